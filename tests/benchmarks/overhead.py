"""What fastmon costs a job, with 95% intervals, beside torch.profiler and an empty CUPTI subscriber.

    scripts/nullgpu "NVIDIA A100-SXM4-80GB" python tests/benchmarks/overhead.py

Without scripts/nullgpu, gpt2 and llama measure real hardware. docs/cost.md has the method.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.cost import calls, start_up, training
from benchmarks.cost.turns import EMPTY_SUBSCRIBER, WorkMissing
from support.paths import SHIM

PARTS = [*training.JOBS_MEASURED, "calls", "start-up"]
DIGITS = {"%": 2, "ns": 0, "ms": 2}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--sets", type=int, help="of fresh processes")
    parser.add_argument("--rounds", type=int, help="in each set")
    parser.add_argument("--steps", type=int, help="in each round")
    parser.add_argument("--shim", type=Path, default=SHIM)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name, least in ("sets", 1), ("rounds", 2), ("steps", 2):
        if vars(args)[name] is not None and vars(args)[name] < least:
            parser.error(f"--{name} must be at least {least}")
    if not (EMPTY_SUBSCRIBER.exists() and args.shim.exists()):
        parser.error("build the shim and the benchmarks with scripts/build")
    return args


def measure(part, args):
    """Rows, and other facts."""
    if part == "calls":
        return calls.measure(args.shim, args.sets or calls.SETS, args.rounds or calls.ROUNDS), {}
    if part == "start-up":
        return start_up.measure(args.shim, args.rounds or start_up.ROUNDS), {}
    sizes = {name: vars(args)[name] for name in ("sets", "rounds", "steps") if vars(args)[name]}
    return training.measure(part, dataclasses.replace(training.JOBS_MEASURED[part], **sizes), args.shim)


def verdict(row):
    if row.at_most is None:
        return ""
    outcome = (
        "met" if row.high <= row.at_most else "MISSED" if row.low > row.at_most else "within the interval"
    )
    return f"{row.at_most:g} {row.unit}: {outcome}"


def print_part(part, rows, facts):
    for row in rows:
        added, low, high = (f"{value:+.{DIGITS[row.unit]}f}" for value in (row.added, row.low, row.high))
        interval = f"({low} to {high})"
        print(f"{row.measure:16}{row.mode:17}{row.over:17}{added:>7} {row.unit:3}{interval:21}{verdict(row)}")
    if facts:
        cpu = ", ".join(f"{mode} {seconds * 1e3:.1f}" for mode, seconds in facts["cpu_s"].items())
        step = f"{facts['step_s']['without'] * 1e3:.1f} ms ({facts['timing']})"
        print(f"  A plain step of {part}: {step}, {facts['launches_per_step']} launches.")
        print(f"  CPU ms a step: {cpu}.")
        print(f"  The sampled mode timed {facts['sampled_steps']} of {facts['steps']} steps.")
    sys.stdout.flush()


def main():
    args = parse_arguments()
    if not args.json:
        print(f"{'Measure':16}{'Watcher':17}{'Over':17}{'Added':>7}{'':4}{'95% interval':21}Target")
    results = {}
    for part in args.parts:
        try:
            rows, facts = measure(part, args)
        except WorkMissing as error:
            sys.exit(f"{part}: {error}")
        results[part] = facts | {"rows": [dataclasses.asdict(row) for row in rows]}
        if not args.json:
            print_part(part, rows, facts)
    if args.json:
        print(json.dumps(results))
    elif any(facts.get("timing") == "modelled" for facts in results.values()):
        print("On the null GPU: the real CUPTI's cost is left out, so this is not the overhead on hardware.")


if __name__ == "__main__":
    main()

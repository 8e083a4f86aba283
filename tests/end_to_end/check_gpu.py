"""Runs the end-to-end cases and the overhead benchmark on this machine's GPUs, and prints one table.

It needs the prebuilt binaries and a Python with PyTorch, and no network. Cases that need more GPUs or
other packages than there are, or that the time limit cuts off, are shown as skipped.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from closed_source.trainer_runs import PROGRAMS, disagreements, train
from end_to_end.cases import CASES
from end_to_end.running import compare, is_installed, run_job
from support.paths import FASTMON, PYTHON, ROOT, SHIM

LONGEST_JOB_S = 120
SHORTEST_JOB_S = 15
WATCHERS = {
    "empty_subscriber": "CUPTI alone",
    "fastmon": "fastmon",
    "fastmon_sampled": "with sampled timing",
    "torch_profiler": "torch.profiler",
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="run only these cases; one is 'overhead'")
    parser.add_argument("--output", type=Path, help="where the traces and logs stay")
    parser.add_argument("--seconds", type=int, default=450, help="the time limit (default: %(default)s)")
    parser.add_argument(
        "--rounds", type=int, default=20, help="of the overhead benchmark (default: %(default)s)"
    )
    return parser.parse_args()


def find_gpus():
    script = (
        "import json, torch; cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()));"
        "print(json.dumps([{'name': card.name, 'capability': card.major} for card in cards]))"
    )
    found = subprocess.run([PYTHON, "-W", "ignore", "-c", script], capture_output=True, text=True)
    if found.returncode:
        sys.exit(f"check-gpu: {PYTHON} cannot import PyTorch. Set FASTMON_PYTHON to one that can.")
    if not (gpus := json.loads(found.stdout)):
        sys.exit("check-gpu: PyTorch sees no GPU. To try this script, run it under scripts/nullgpu.")
    return gpus


def check_case(case, folder, gpus, seconds):
    if case.gpus > len(gpus):
        return "skipped", f"needs {case.gpus} GPUs"
    if case.capability > gpus[0]["capability"]:
        return "skipped", f"needs compute capability {case.capability}"
    if missing := [package for package in case.needs if not is_installed(package)]:
        return "skipped", f"needs {', '.join(missing)}"
    run_job(
        case, folder, timeout=seconds, library="transformers" if is_installed("transformers") else "torch"
    )
    rows = compare(case, folder)
    if wrong := [row for row in rows if not row.holds]:
        return "FAILED", "; ".join(f"{row.figure} is {row.reported}, not {row.expected}" for row in wrong[:3])
    return "ok", f"{len(rows)} figures agree"


def check_trainer(build, folder, gpus):
    """The static build holds the null GPU's own libraries, so it cannot run on a card."""
    if not (PROGRAMS / f"trainer_{build}").exists():
        return "skipped", f"needs scripts/build trainer_{build}"
    packages = [path for place in sys.path for path in Path(place).glob("nvidia/*/lib")]
    places = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *packages]
    places.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64"))
    if not any(Path(place, "libcudart.so.13").exists() for place in places):
        return "skipped", "needs the libraries of CUDA 13"
    folder.mkdir(parents=True, exist_ok=True)
    options = f"ranks={min(len(gpus), 2)} micro_batches=2"
    job, report, facts = train(folder, build, options, LD_LIBRARY_PATH=":".join(map(str, places)))
    (folder / "job.log").write_text(job.output + job.errors)
    if wrong := disagreements(report, facts):
        return "FAILED", "; ".join(wrong[:3])
    return "ok", "steps, FLOPs, collectives, model and memory agree"


def check_overhead(folder, seconds, rounds):
    command = [PYTHON, ROOT / "tests/benchmarks/overhead.py", "gpt2", "--json", "--sets", "1"]
    command += ["--rounds", str(rounds), "--steps", "5"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.log").write_text(printed.stdout + printed.stderr)
    if printed.returncode:
        raise RuntimeError(f"the benchmark ended with {printed.returncode}: {printed.stderr.strip()}")
    result = json.loads(printed.stdout)["gpt2"]
    costs = [
        f"{WATCHERS[row['mode']]} {row['added']:+.1f}% ± {row['high'] - row['added']:.1f}"
        for row in result["rows"]
        if row["over"] == "without"
    ]
    return "measured", f"{result['step_s']['without'] * 1e3:.1f} ms a step; {', '.join(costs)}"


def main():
    args = parse_arguments()
    deadline = time.monotonic() + args.seconds
    for binary in FASTMON, SHIM:
        if not binary.exists():
            sys.exit(f"check-gpu: {binary} is missing. Build it with scripts/build.")
    gpus = find_gpus()
    output = (args.output or Path("fastmon-traces", time.strftime("check-gpu-%Y%m%d-%H%M%S"))).resolve()

    checks = {case.name: lambda f, s, case=case: check_case(case, f, gpus, s) for case in CASES}
    first, *rest = checks.items()
    for build in "dlsym", "shared":
        checks[f"closed-{build}"] = lambda f, _, build=build: check_trainer(build, f, gpus)
        rest.insert(0, (f"closed-{build}", checks[f"closed-{build}"]))
    print(f"{len(gpus)} × {gpus[0]['name']}\n{'Case':<24}{'Result':<10}Detail")
    results = []
    for name, check in [first, ("overhead", lambda f, s: check_overhead(f, s, args.rounds)), *rest]:
        if not any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns):
            continue
        seconds = min(LONGEST_JOB_S, deadline - time.monotonic())
        try:
            result, detail = (
                check(output / name, seconds) if seconds > SHORTEST_JOB_S else ("skipped", "no time left")
            )
        except (RuntimeError, OSError, ValueError, subprocess.TimeoutExpired) as error:
            cut_off = time.monotonic() >= deadline
            result, detail = (
                ("skipped", "no time left") if cut_off else ("FAILED", str(error).splitlines()[0])
            )
        print(f"{name:<24}{result:<10}{detail}", flush=True)
        results.append(result)
    if not results:
        sys.exit(f"check-gpu: no case matches. The cases are: overhead {' '.join(checks)}")
    print(f"Traces and logs are in {output}")
    sys.exit("FAILED" in results)


if __name__ == "__main__":
    main()

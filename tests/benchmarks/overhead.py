"""What fastmon adds to a training step of GPT-2, beside torch.profiler.

Three processes hold the same model: one plain, one under the shim, one under torch.profiler. They take
turns, so that a machine's moods touch all alike. On the null GPU, kernels are instantaneous, which is the
worst case, and the figures leave out the cost of the real CUPTI:

    scripts/nullgpu "NVIDIA A100-SXM4-80GB" python tests/benchmarks/overhead.py
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODES = ["without", "fastmon", "torch_profiler"]
WARMUP_STEPS = 12
# Long enough for the shim's writer to finish a round's records, so that they count against that round.
SETTLE_S = 0.25


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    parser.add_argument("--shim", type=Path, default=ROOT / "build/lib/libfastmon.so")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", choices=MODES, help=argparse.SUPPRESS)
    return parser.parse_args()


def make_step():
    sys.path.insert(0, str(ROOT / "tests/jobs"))
    import models
    import torch
    from transformer import SHAPES

    model = models.build(SHAPES["gpt2"])
    optimizer = torch.optim.AdamW(model.parameters())
    ids = models.batch(SHAPES["gpt2"], 2, 1024)

    def step():
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = models.loss_of(model, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return step


def work(mode):
    """Runs as many steps as each line of input says, and answers with their cost."""
    from torch.profiler import profile

    step = make_step()
    for line in sys.stdin:
        profiling = mode == "torch_profiler"
        with profile(record_shapes=True, profile_memory=True) if profiling else contextlib.nullcontext():
            cpu_before = time.process_time()
            times = [step() for _ in range(int(line))]
            time.sleep(SETTLE_S if mode == "fastmon" else 0)
            cpu_s = (time.process_time() - cpu_before) / len(times)
        print(json.dumps({"step_s": statistics.median(times), "cpu_s": cpu_s}), flush=True)


def start_worker(mode, shim, folder):
    preloads = [
        path for path in os.environ.get("LD_PRELOAD", "").split(":") if path and "libfastmon" not in path
    ]
    environment = {
        "NULLGPU_INSTANT": "1",
        **os.environ,
        "LD_PRELOAD": ":".join(preloads),
        "KINETO_LOG_LEVEL": "5",
    }
    environment.pop("CUDA_INJECTION64_PATH", None)
    if mode == "fastmon":
        environment["LD_PRELOAD"] = ":".join([str(shim.resolve()), *preloads])
        environment |= {"FASTMON_DIR": folder, "FASTMON_DISK_BUDGET_MB": "1e6", "FASTMON_LOG_LEVEL": "info"}
    command = [sys.executable, "-W", "ignore", __file__, "--worker", mode]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def ask(worker, steps):
    print(steps, file=worker.stdin, flush=True)
    answer = worker.stdout.readline()
    if not answer:
        sys.exit("a worker failed")
    return json.loads(answer)


def check_trace(folder, steps):
    """A shim that recorded nothing would be cheap too."""
    (trace,) = Path(folder).glob("*.jsonl")
    with trace.open() as lines:
        modelled = json.loads(next(lines)).get("modelled", False)
        kinds = Counter(line.split('"', 4)[3] for line in lines)
    layers, linears = 12, 6
    if (
        kinds["gemm"] != steps * 3 * (layers * linears + 1)
        or kinds["dropped"]
        or kinds["gpu"] < kinds["launch"]
    ):
        sys.exit(f"the trace lacks some of the work: {dict(kinds)}")
    return {
        "timing": "modelled" if modelled else "measured",
        "launches_per_step": round(kinds["launch"] / steps),
        "allocator_events_per_step": round(kinds["tensor"] / steps),
        "trace_bytes_per_step": trace.stat().st_size // steps,
    }


def summarise(rounds):
    """Each round is compared with the plain process's in the same turn."""
    result = {}
    for measure, added in [("step_s", "overhead"), ("cpu_s", "cpu_overhead")]:
        result[measure] = {mode: statistics.median(turn[mode][measure] for turn in rounds) for mode in MODES}
        result[added] = {}
        for mode in MODES[1:]:
            shares = [turn[mode][measure] / turn["without"][measure] - 1 for turn in rounds]
            low, median, high = statistics.quantiles(shares, n=4) if len(shares) > 1 else shares * 3
            result[added][mode] = {"median": median, "quartiles": [low, high]}
    return result


def measure(args):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        workers = {mode: running.enter_context(start_worker(mode, args.shim, folder)) for mode in MODES}
        for mode, worker in workers.items():
            ask(worker, 2 if mode == "torch_profiler" else WARMUP_STEPS)
        orders = [MODES if turn % 2 else MODES[::-1] for turn in range(args.rounds)]
        rounds = [{mode: ask(workers[mode], args.steps) for mode in order} for order in orders]
        running.close()
        return check_trace(folder, WARMUP_STEPS + args.rounds * args.steps) | summarise(rounds)


def print_table(result):
    print(f"{'':16}{'step':>10}{'added (quartiles)':>30}{'CPU, all threads':>20}")
    for mode in MODES:
        added = ""
        if share := result["overhead"].get(mode):
            added = "{:+.1%} ({:+.1%} to {:+.1%})".format(share["median"], *share["quartiles"])
        step_ms, cpu_ms = (result[measure][mode] * 1e3 for measure in ("step_s", "cpu_s"))
        print(f"{mode:16}{step_ms:7.2f} ms{added:>30}{cpu_ms:17.2f} ms")
    print(
        f"Each step: {result['launches_per_step']} launches, {result['allocator_events_per_step']} allocator "
        f"events, {result['trace_bytes_per_step'] // 1000} KB of trace."
    )
    if result["timing"] == "modelled":
        print("On the null GPU: the real CUPTI's cost is left out, so this is not the overhead on hardware.")


def main():
    args = parse_arguments()
    if args.worker:
        work(args.worker)
    elif args.json:
        print(json.dumps(measure(args)))
    else:
        print_table(measure(args))


if __name__ == "__main__":
    main()

"""Measures `fastmon report` on 16,384 ranks of 50 steps and on 256 ranks of 10,000, on two cores.

The traces are generated from a real run of GPT-2 on the null GPU, and take up to 6 GB while they last.
Exits with 1 if a report takes over 60 s or 1 GB, needs a second screen or misses a planted fault.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.reading import Cost
from scale.generate import generate, host_name
from support.paths import A100, FASTMON, JOBS, NULLGPU, PYTHON, SHIM

SIZES = {"wide": (16384, 50), "long": (256, 10000)}
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2"
REDUCED = ["sh", "-c", MPIRUN + ' "$0" reduce "$1" | "$0" report - --json']


def record(folder):
    job = [
        JOBS / "train.py",
        "--model=gpt2",
        "--ranks=2",
        "--parallel=ddp",
        "--steps=50",
        "--length=1024",
        "--batch=8",
    ]
    variables = {"LD_PRELOAD": SHIM, "FASTMON_DIR": folder}
    subprocess.run(
        [NULLGPU, A100, PYTHON, *job], env=os.environ | variables, cwd=folder, check=True, capture_output=True
    )
    return next(folder.glob("rank0-*.jsonl"))


def measure(scratch, *command):
    """The cost, and the file with the output. JSON of this size does not belong in a pipe's reader."""
    output, start = scratch / "output", time.perf_counter()
    with output.open("w") as file:
        done = subprocess.run(
            ["time", "-f", "\n%U %S %M", *command], stdout=file, stderr=subprocess.PIPE, text=True
        )
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        sys.exit(done.stderr)
    user, system, kibibytes = map(float, done.stderr.splitlines()[-1].split())
    return Cost(seconds, user + system, kibibytes * 1024 / 1e6), output


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").digest()


def check(trace, scratch, ranks, steps):
    """What was missed."""
    folder = scratch / "traces"
    faults = generate(trace, folder, ranks, steps)
    size = sum(path.stat().st_size for path in folder.rglob("*.jsonl"))
    print(f"{ranks} ranks of {steps} steps, {size / 1e9:.1f} GB of traces", flush=True)
    costs = {}
    costs["text"], output = measure(scratch, FASTMON, "report", folder)
    text = output.read_text()
    costs["--json"], output = measure(scratch, FASTMON, "report", folder, "--json")
    alone = digest(output)
    costs["--json, reduced"], output = measure(scratch, *REDUCED, FASTMON, folder)
    print(text, *(f"{name:20} {cost}" for name, cost in costs.items()), sep="\n")
    print(f"{output.stat().st_size / 1e9:.1f} GB of JSON\n", flush=True)

    words = " ".join(text.split())
    planted = [f"{rank} on {host_name(rank)}" for rank in (faults.slow_gpu, faults.slow_host)]
    planted += [f"on {host_name(faults.full_host * 8)}", f"at step {faults.slow_from + 1:,}"]
    missed = [f"{name}: {cost}" for name, cost in costs.items() if cost.seconds > 60 or cost.megabytes > 1000]
    missed += [f"not named: {phrase}" for phrase in planted if phrase not in words]
    missed += ["more than one screen"] * (text.count("\n") > 40)
    return missed + ["another report under mpirun"] * (digest(output) != alone)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SIZES)
    parser.add_argument("--trace", type=Path, help="generate from this rank of a data-parallel run instead")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    missed = []
    with tempfile.TemporaryDirectory() as real:
        trace = args.trace or record(Path(real))
        for name in [args.only] if args.only else SIZES:
            with tempfile.TemporaryDirectory() as scratch:
                missed += check(trace, Path(scratch), *SIZES[name])
    sys.exit("\n".join(["Missed:", *missed]) if missed else 0)


if __name__ == "__main__":
    main()

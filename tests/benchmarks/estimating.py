"""Measures the time and memory that `fastmon estimate` takes for Llama 3. Exits with 1 if a target is missed.

.venv/bin/python tests/benchmarks/estimating.py [8b] [70b]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TARGETS = {"8b": (64, 30, 2), "70b": (512, 120, 4)}  # Ranks, seconds and GB.


def resident_bytes(process):
    try:
        return sum(one.memory_info().rss for one in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:
        return 0


def measure(size, device, ranks):
    """Seconds, CPU seconds, the GB of all processes together, and the verdict."""
    job = [sys.executable, ROOT / "tests/jobs/llama3.py", size, device]
    command = [
        ROOT / "build/bin/fastmon",
        "estimate",
        "--gpu",
        "H100",
        "--world-size",
        str(ranks),
        "--",
        *job,
    ]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    before, start, most = os.times(), time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        run = psutil.Popen(command, env=variables, stdout=output, stderr=subprocess.STDOUT)
        while run.poll() is None:
            most = max(most, resident_bytes(run))
            time.sleep(0.1)
        output.seek(0)
        lines = output.readlines()
    seconds, after = time.perf_counter() - start, os.times()
    if run.returncode not in (0, 1):
        sys.exit("".join(lines))
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return (
        seconds,
        cpu,
        most / 1e9,
        next(line.strip() for line in lines if line.startswith(("fits", "needs"))),
    )


def main():
    missed = False
    for size in sys.argv[1:] or TARGETS:
        ranks, most_seconds, most_gigabytes = TARGETS[size]
        for device in ("meta", "cuda"):
            seconds, cpu, gigabytes, verdict = measure(size, device, ranks)
            missed |= seconds > most_seconds or gigabytes > most_gigabytes
            print(
                f"{size:>3} on {ranks:3} ranks, built on {device}: {seconds:5.1f} s of {most_seconds:3}, "
                f"{cpu:5.1f} s CPU, {gigabytes:.2f} GB of {most_gigabytes}; {verdict}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

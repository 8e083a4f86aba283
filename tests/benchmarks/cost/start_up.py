"""What the shim adds to the life of a process that never uses CUDA."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.cost.turns import WorkMissing, in_turn, row_of

MODES = ["without", "fastmon"]
ROUNDS, STARTS = 20, 9
TARGET_MS = 2
# Python's extension modules are found through dlsym, which the shim wraps.
COMMANDS = {
    "true": [shutil.which("true")],
    "python": [sys.executable, "-I", "-S", "-c", "import ctypes, select"],
}


def life_ms(command, environment, folder):
    start = time.perf_counter()
    subprocess.run(command, env=environment, cwd=folder, check=True)
    return (time.perf_counter() - start) * 1e3


def check_loaded(environment, shim):
    maps = subprocess.run(
        [shutil.which("cat"), "/proc/self/maps"], env=environment, capture_output=True, text=True
    )
    if str(shim) not in maps.stdout:
        raise WorkMissing(f"{shim} was not loaded: {maps.stderr}")


def measure(shim, rounds):
    environments = {"without": {}, "fastmon": {"LD_PRELOAD": str(shim.resolve())}}
    check_loaded(environments["fastmon"], shim.resolve())
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, command in COMMANDS.items():
            turns = [
                {mode: life_ms(command, environments[mode], folder) for mode in in_turn(MODES, number)}
                for number in range(rounds * STARTS)
            ]
            pairs = [turn["fastmon"] - turn["without"] for turn in turns]
            added = [statistics.median(pairs[at : at + STARTS]) for at in range(0, len(pairs), STARTS)]
            rows.append(row_of(f"start_{name}", "fastmon", "without", "ms", added, TARGET_MS))
        if os.listdir(folder):
            raise WorkMissing("a process without CUDA left files behind")
    return rows

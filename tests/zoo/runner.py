"""Imports PyTorch once, and forks a process for each run of each program. recording.py starts it.

The truth comes from a run of its own, since counting FLOPs changes the kernels that PyTorch launches.
"""

import contextlib
import gc
import importlib
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import ranks
import torch
from zoo import programs, truth
from zoo.job import Job, WitnessedJob
from zoo.recording import RUNS

TIME_LIMIT_S = 900


def run_here(program, run, folder):
    """The forked process's whole life. It exits as a script does, so that the shim ends its trace."""
    os.setpgid(0, 0)
    signal.alarm(TIME_LIMIT_S)
    os.chdir(folder)
    with open(folder.with_suffix(".log"), "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(RUNS[run], FASTMON_DIR=str(folder))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(program.gpus)))
    ranks.join(program.processes)
    random.seed(0)
    torch.manual_seed(0)
    with WitnessedJob(folder) if run == "witness" else Job() as job:
        program.function(job)
    torch.cuda.synchronize()
    ranks.leave()
    sys.exit(0)


def succeeds(program, run, home):
    folder = home / run
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if (child := os.fork()) == 0:
        run_here(program, run, folder)
    try:
        failed = os.waitpid(child, 0)[1]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
    if failed:
        shutil.rmtree(folder)
        print(f"zoo: {program.name} failed: see {folder}.log", file=sys.stderr)
    return not failed


def witness(program, home):
    """Writes truth.json, unless the one that is there came from the same source."""
    path, source = home / "truth.json", program.source_digest()
    if path.exists() and json.loads(path.read_text())["source"] == source:
        return True
    path.unlink(missing_ok=True)
    if not succeeds(program, "witness", home):
        return False
    accounts = [json.loads(file.read_text()) for file in sorted((home / "witness").glob("rank*.json"))]
    path.write_text(json.dumps(truth.from_accounts(accounts, program.gpus) | {"source": source}) + "\n")
    shutil.rmtree(home / "witness")
    return True


def main(patterns, folder, runs, names_to):
    chosen = sorted(programs.matching(patterns), key=lambda program: program.imports)
    for program in chosen:
        start, home = time.monotonic(), Path(folder, program.name)
        for module in program.imports:
            importlib.import_module(module)
        gc.freeze()
        if witness(program, home) and all(succeeds(program, run, home) for run in runs):
            print(f"zoo: recorded {program.name} in {time.monotonic() - start:.1f} s", file=sys.stderr)
    Path(names_to).write_text(json.dumps(sorted(program.name for program in chosen)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

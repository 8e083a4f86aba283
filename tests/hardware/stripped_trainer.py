"""The C++ trainer without symbols. Its static build holds the null GPU's libraries, and is left out."""

import functools
import json
import os
import sys
from pathlib import Path

from closed_source.trainer_runs import PROGRAMS, disagreements
from end_to_end.processes import run_logged
from end_to_end.running import read_report, under_shim
from hardware.checks import FAILED, OK, SKIPPED, Check, Outcome


def library_folders():
    folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))]
    folders += [path for place in sys.path for path in Path(place).glob("nvidia/*/lib")]
    return [*folders, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")]


def run(build, folder, machine, seconds):
    program, log, folders = PROGRAMS / f"trainer_{build}", folder / "job.log", library_folders()
    if not program.exists():
        return Outcome(SKIPPED, "needs scripts/build hardware_check")
    if not any(Path(place, "libcudart.so.13").exists() for place in folders):
        return Outcome(SKIPPED, "needs the libraries of CUDA 13")
    command = [program, f"ranks={min(len(machine.gpus), 2)}", "micro_batches=2"]
    run_logged(command, log, under_shim(folder, *folders), seconds)
    facts = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    if wrong := disagreements(read_report(folder), sorted(facts, key=lambda own: own["rank"])):
        return Outcome(FAILED, f"{len(wrong)} figures disagree", "\n".join(wrong))
    return Outcome(OK, "steps, FLOPs, collectives, model and memory agree")


CHECKS = [Check(f"closed-{build}", functools.partial(run, build)) for build in ("shared", "dlsym")]

"""Processes that differ only in their watcher. They take turns, so a machine's moods touch all alike."""

import contextlib
import json
import os
import select
import statistics
import subprocess
from dataclasses import dataclass

from support.paths import BUILD

PROGRAMS = BUILD / "tests/benchmarks"
EMPTY_SUBSCRIBER = PROGRAMS / "libempty_subscriber.so"
SHIM_MODES = {"fastmon": "all", "fastmon_sampled": "sampled"}
SUBSCRIBER_MODES = {"empty_subscriber", "callbacks", "device_buffers", "whole_graphs"}
START_S, ROUND_S = 180, 30  # A worker that takes longer hangs.
# Student's t for a two-sided 95% interval, by degrees of freedom. Between two, the larger value applies.
STUDENT = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}


class WorkMissing(Exception):
    """A watcher that recorded nothing would be cheap too."""


@dataclass
class Row:
    measure: str
    mode: str
    over: str
    unit: str
    added: float
    low: float
    high: float
    at_most: float | None
    # For a training step: the same comparison in CPU time, and with pinned threads.
    cpu: "Row | None" = None
    pinned: "Row | None" = None


def row_of(measure, mode, over, unit, samples, at_most=None):
    """The mean of independent samples, with its 95% interval."""
    mean = statistics.fmean(samples)
    factor = STUDENT[max(degrees for degrees in STUDENT if degrees < len(samples))]
    margin = factor * statistics.stdev(samples) / len(samples) ** 0.5
    return Row(measure, mode, over, unit, mean, mean - margin, mean + margin, at_most)


def samples_of(sets):
    """A process keeps its luck in memory layout, so its rounds make one sample, unless there is no other."""
    return sets if len(sets) > 1 else [[turn] for turn in sets[0]]


def environment_for(mode, shim, folder, **variables):
    preloads = [path for path in os.environ.get("LD_PRELOAD", "").split(":") if "libfastmon" not in path]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_INJECTION64_PATH"}
    if mode in SUBSCRIBER_MODES:
        environment["CUDA_INJECTION64_PATH"] = str(EMPTY_SUBSCRIBER)
    if mode in SHIM_MODES:
        preloads.insert(0, str(shim.resolve()))
        environment |= {"FASTMON_DIR": str(folder / mode), "FASTMON_TIMING": SHIM_MODES[mode]}
    return environment | {"LD_PRELOAD": ":".join(filter(None, preloads))} | variables


@contextlib.contextmanager
def workers(command, environments, folder):
    """Yields `ask(mode, request)`, which runs one round. Each worker's stderr is kept for when it fails."""
    with contextlib.ExitStack() as running:
        processes, started = {}, set()
        for mode, environment in environments.items():
            log = running.enter_context((folder / f"{mode}.log").open("w"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            processes[mode] = running.enter_context(
                subprocess.Popen(command, env=environment, text=True, **pipes)
            )
            running.callback(processes[mode].kill)

        def ask(mode, request):
            process = processes[mode]
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), f"{request}\n".encode())
            spoke, _, _ = select.select([process.stdout], [], [], ROUND_S if mode in started else START_S)
            started.add(mode)
            with contextlib.suppress(json.JSONDecodeError):
                return json.loads(process.stdout.readline() if spoke else "")
            process.kill()
            log = (folder / f"{mode}.log").read_text(errors="replace")
            raise WorkMissing(f"its worker {'failed' if spoke else 'hung'}\n{log[-2000:]}")

        yield ask
        for process in processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=ROUND_S)


def in_turn(modes, number):
    """The order in a round: each order is followed by its reverse, which cancels a steady drift."""
    shift = number // 2 % len(modes)
    order = modes[shift:] + modes[:shift]
    return order[::-1] if number % 2 else order

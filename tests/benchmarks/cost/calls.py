"""The shim's own time on the job's thread for one call, beyond what an empty subscriber costs."""

import json
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.cost.turns import PROGRAMS, WorkMissing, environment_for, in_turn, row_of, samples_of, workers

MODES = ["empty_subscriber", "fastmon"]
SETS, ROUNDS, CALLS = 10, 8, 2000
TARGETS_NS = {"launch": 60, "allocator_event": 40, "cublasSgemm": None, "cublasLtMatmul": None}


def check_trace(folder, rounds):
    (path,) = folder.glob("*.jsonl")
    counts = [Counter()]
    with path.open() as lines:
        for kind in (json.loads(line)["e"] for line in lines):
            counts[-1][kind] += 1
            if kind == "sync":
                counts.append(Counter())
    expected = (3 * CALLS, CALLS, 2 * CALLS)
    whole = [(count["launch"], count["tensor"], count["gemm"]) == expected for count in counts[:-1]]
    total = sum(counts, Counter())
    if whole != [True] * rounds or total["gpu"] != total["launch"] or total["dropped"]:
        raise WorkMissing(f"the trace lacks some of the calls: {counts}")


def run_set(rounds, shim, folder):
    variables = {"NULLGPU_INSTANT": "1", "FASTMON_DETAIL": "full"}
    environments = {mode: environment_for(mode, shim, folder, **variables) for mode in MODES}
    with workers([PROGRAMS / "calls_benchmark", "turns"], environments, folder) as ask:
        turns = [{mode: ask(mode, CALLS) for mode in in_turn(MODES, number)} for number in range(rounds + 1)]
    check_trace(folder / "fastmon", len(turns))
    return turns[1:]


def measure(shim, sets, rounds):
    measured = []
    for _ in range(sets):
        with tempfile.TemporaryDirectory() as folder:
            measured.append(run_set(rounds, shim, Path(folder)))
    rows = []
    for call, at_most in TARGETS_NS.items():
        added = [
            statistics.median(turn["fastmon"][call] - turn["empty_subscriber"][call] for turn in turns)
            for turns in samples_of(measured)
        ]
        rows.append(row_of(call, "fastmon", "empty_subscriber", "ns", added, at_most))
    return rows

"""What each watcher adds to a training step."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.cost.turns import (
    SHIM_MODES,
    WorkMissing,
    environment_for,
    in_turn,
    row_of,
    samples_of,
    workers,
)
from support.paths import FASTMON, JOBS

MODES = ["without", "empty_subscriber", "fastmon", "fastmon_sampled", "torch_profiler"]
# The sampled mode times its first 20 steps, and the shim reads kernel arguments in the first few.
WARMUP_STEPS = {
    "without": 4,
    "empty_subscriber": 4,
    "fastmon": 12,
    "fastmon_sampled": 22,
    "torch_profiler": 2,
}
PROFILER_STEPS = 2  # Its cost is plain at once, and it takes seconds to digest a long round.
SMALLEST_ACTIVITY_RECORD = 80
EXPECTED_WARNINGS = {"sampled_timing", "above_peak"}  # Instantaneous kernels can beat the card's peak.
COMPARISONS = [*((mode, "without") for mode in MODES[1:]), ("fastmon", "empty_subscriber")]


@dataclass(frozen=True)
class Job:
    shape: str
    batch: int
    length: int
    instant: bool
    sets: int
    rounds: int
    steps: int
    targets: dict = field(default_factory=dict)  # For fastmon, in percent, by what it is compared with.


JOBS_MEASURED = {
    "gpt2": Job("gpt2", 2, 1024, True, 6, 40, 4, {"empty_subscriber": 3, "without": 5}),
    "llama": Job("llama-1b", 4, 1024, False, 3, 4, 4, {"without": 0.5}),
}


def check_trace(folder, mode, job, flops):
    """Each step of each round must be there with the formula's FLOPs, all its launches, and its GPU times."""
    command = [FASTMON, "report", folder / mode, "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    steps = report["ranks"][0]["steps"][WARMUP_STEPS[mode] :]
    warnings = [warning for warning in report["warnings"] if warning["code"] not in EXPECTED_WARNINGS]
    if warnings or len(steps) != job.rounds * job.steps:
        raise WorkMissing(f"{mode} saw {len(steps)} of {job.rounds * job.steps} steps: {warnings}")
    launches = statistics.mode(step["launches"] for step in steps)
    for number, step in enumerate(steps):
        timed = step["timeline"] is not None or (mode == "fastmon_sampled" and step["unsampled"])
        whole = step["flops"]["model"] == flops and step["launches"] == launches
        if not (timed and whole and step["peak_allocated_bytes"]):
            raise WorkMissing(f"the trace of {mode} lacks work in round {number // job.steps + 1}: {step}")
    timelines = [step["timeline"] for step in steps if step["timeline"]]
    facts = {"timed_steps": len(timelines), "steps": len(steps)}
    return facts | {"timing": report["timing"], "launches_per_step": launches}


def check_peers(rounds, job, launches):
    for number, turn in enumerate(rounds, 1):
        if turn["empty_subscriber"]["activity_bytes"] < job.steps * launches * SMALLEST_ACTIVITY_RECORD:
            raise WorkMissing(f"the empty subscriber was given too few records in round {number}")
        if turn["torch_profiler"]["gpu_records"] < 0.99 * PROFILER_STEPS * launches:
            raise WorkMissing(f"torch.profiler's trace lacks kernels in round {number}")


def run_set(job, shim, folder):
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")])),
        "PYTHONHASHSEED": "0",
        "KINETO_LOG_LEVEL": "5",
        "NULLGPU_INSTANT": str(int(job.instant)),
    }
    environments = {
        mode: environment_for(mode, shim, folder, BENCHMARK_MODE=mode, **variables) for mode in MODES
    }
    script = Path(__file__).with_name("training_worker.py")
    command = [sys.executable, "-W", "ignore", script, job.shape, str(job.batch), str(job.length)]
    with workers(command, environments, folder) as ask:
        flops = [ask(mode, WARMUP_STEPS[mode])["model_flops"] for mode in MODES].pop()
        rounds = [
            {
                mode: ask(mode, PROFILER_STEPS if mode == "torch_profiler" else job.steps)
                for mode in in_turn(MODES, number)
            }
            for number in range(job.rounds)
        ]
    facts = {mode: check_trace(folder, mode, job, flops) for mode in SHIM_MODES}
    check_peers(rounds, job, facts["fastmon"]["launches_per_step"])
    return rounds, facts


def mean_of(rounds, mode, figure="step_s"):
    return statistics.fmean(turn[mode][figure] for turn in rounds)


def percent_added(rounds, mode, over):
    """A shared machine's speed can halve between two turns, which a mean would take for a watcher's cost."""
    return 100 * (statistics.median(turn[mode]["step_s"] / turn[over]["step_s"] for turn in rounds) - 1)


def measure(name, job, shim):
    sets = []
    for _ in range(job.sets):
        with tempfile.TemporaryDirectory() as folder:
            rounds, facts = run_set(job, shim, Path(folder))
        sets.append(rounds)
    rows = []
    for mode, over in COMPARISONS:
        added = [percent_added(rounds, mode, over) for rounds in samples_of(sets)]
        rows.append(
            row_of(name, mode, over, "%", added, job.targets.get(over) if mode == "fastmon" else None)
        )
    every = [turn for rounds in sets for turn in rounds]
    means = {figure: {mode: mean_of(every, mode, figure) for mode in MODES} for figure in ("step_s", "cpu_s")}
    return rows, facts["fastmon"] | means | {"sampled_steps": facts["fastmon_sampled"]["timed_steps"]}

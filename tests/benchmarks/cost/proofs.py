"""What each watcher must show of a training job for its cost to count. These raise WorkMissing."""

import json
import statistics
import subprocess

from benchmarks.cost.turns import WorkMissing
from support.paths import FASTMON

SMALLEST_KERNEL_RECORD = 80
EXPECTED_WARNINGS = {"sampled_timing", "above_peak"}  # Instantaneous kernels can beat the card's peak.
NOT_SAMPLED = "with this release of CUPTI, the shim times every step"


def failed(faults):
    """A mode that the shim rightly declines has no figure, but nothing went wrong."""
    return any(reason != NOT_SAMPLED for reason in faults.values())


def check_trace(traces, mode, answers):
    """Each step of each round must be there with the formula's FLOPs, all its launches, and its GPU times."""
    printed = subprocess.run([FASTMON, "report", traces, "--json"], capture_output=True, text=True)
    if printed.returncode:
        raise WorkMissing(f"fastmon report ended with {printed.returncode}: {printed.stderr}")
    report, last = json.loads(printed.stdout), answers[-1]
    steps = report["ranks"][0]["steps"]
    warnings = [warning for warning in report["warnings"] if warning["code"] not in EXPECTED_WARNINGS]
    if [warning["code"] for warning in warnings] == ["not_sampled"]:
        raise WorkMissing(NOT_SAMPLED)
    if warnings or len(steps) != last["steps_done"]:
        raise WorkMissing(f"it saw {len(steps)} of {last['steps_done']} steps: {warnings}")
    steps = steps[-sum(answer["steps"] for answer in answers) :]
    launches = statistics.mode(step["launches"] for step in steps)
    for step in steps:
        timed = step["timeline"] is not None or (mode == "fastmon_sampled" and step["unsampled"])
        whole = step["flops"]["model"] == last["model_flops"] and step["launches"] == launches
        if not (timed and whole and step["peak_allocated_bytes"]):
            raise WorkMissing(f"its trace lacks work in step {step['number']}\n{step}")
    if mode == "fastmon_sampled":
        return {"sampled_steps": sum(step["timeline"] is not None for step in steps), "steps": len(steps)}
    return {"timing": report["timing"], "launches_per_step": launches}


def check_profiler(answers, launches):
    for number, answer in enumerate(answers, 1):
        if answer["gpu_records"] < 0.99 * answer["steps"] * launches:
            raise WorkMissing(f"its trace lacks kernels in round {number}")


def check_subscriber(mode, answers, launches, graphed):
    for number, answer in enumerate(answers, 1):
        if answer["cupti_status"]:
            raise WorkMissing(f"CUPTI refused it with error {answer['cupti_status']}")
        found, every_kernel = answer["activity_bytes"], answer["steps"] * launches * SMALLEST_KERNEL_RECORD
        if mode == "callbacks":
            as_asked = found == 0
        elif mode == "whole_graphs" and graphed:
            as_asked = 0 < found < every_kernel
        else:
            as_asked = found >= every_kernel
        if not answer["called_back"]:
            raise WorkMissing(f"it got no callback in round {number}")
        if not as_asked:
            raise WorkMissing(f"it got {found} bytes of records in round {number}")

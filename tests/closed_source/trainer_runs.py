"""Runs the stripped trainer under the shim, and compares the report with what the trainer said of itself."""

import json
import subprocess

from support.paths import BUILD, FASTMON
from support.shim_runs import run

PROGRAMS = BUILD / "tests/closed_source"
NULL_LIBRARIES = BUILD / "lib/nullgpu"


def train(folder, build, options, **variables):
    """The finished run, the report, and each rank's own figures."""
    job = run(folder, [PROGRAMS / f"trainer_{build}", *options.split()], **variables)
    if job.code:
        raise RuntimeError(f"the trainer ended with {job.code}: {job.errors}")
    printed = subprocess.run([FASTMON, "report", "--json"], cwd=folder, capture_output=True, text=True)
    if printed.returncode:
        raise RuntimeError(f"fastmon report ended with {printed.returncode}: {printed.stderr}")
    facts = [json.loads(line) for line in job.output.splitlines() if line.startswith("{")]
    return job, json.loads(printed.stdout), sorted(facts, key=lambda rank: rank["rank"])


def disagreements(report, facts):
    """The figures that are wrong, each with what was reported and what is true."""
    own, model = facts[0], report["model"]
    figures = [
        ("ranks", report["world_size"], len(facts)),
        ("replicas", report["parallelism"]["replicate"], len(facts)),
        ("the model's size is exact", model["exact"], False),
        ("tokens", report["summary"]["tokens_per_step"], own["step_tokens"] * len(facts)),
        (
            "bytes all-reduced in a step",
            round(sum(row["calls"] * row["bytes"] for row in report["collectives"])),
            4 * own["parameters"] if own["step_all_reduces"] else 0,
        ),
    ]
    for key in "parameters", "trainable":
        near = abs((model[key] or 0) / own["parameters"] - 1) < 0.01
        figures.append((key, own["parameters"] if near else model[key], own["parameters"]))
    for rank, true in zip(report["ranks"], facts, strict=False):
        flops = [step["flops"]["gemm"] for step in rank["steps"]]
        figures.append(("the steps' FLOPs", flops, [true["step_flops"]] * true["steps"]))
        # On a card, NCCL and cuBLASLt take memory of their own, of which the trainer knows nothing.
        peak = rank["memory"]["peak_device_bytes"]
        peak = peak if report["timing"] == "modelled" else min(peak or 0, true["device_bytes"])
        figures.append(("peak device memory", peak, true["device_bytes"]))
    return [f"{name} is {reported}, not {true}" for name, reported, true in figures if reported != true]

"""Figures that only hardware can give: what watching costs, and the memory that `estimate` must allow for."""

import contextlib
import dataclasses
import functools
import json

from benchmarks.cost.proofs import failed
from end_to_end.cases import Case
from end_to_end.processes import JobFailed, run_logged
from end_to_end.running import read_facts, run_job
from hardware.checks import FAILED, MEASURED, Check, Outcome, check_of
from support.paths import PYTHON, ROOT

WATCHERS = {
    "empty_subscriber": "CUPTI alone",
    "fastmon": "fastmon",
    "fastmon_sampled": "with sampled timing",
    "torch_profiler": "torch.profiler",
}
CHOICES = {
    "callbacks": "callbacks alone",
    "device_buffers": "with kernel records",
    "empty_subscriber": "in host-pinned buffers",
    "whole_graphs": "of whole graphs",
    "fastmon": "fastmon",
}


def percent(row):
    return f"{row['added']:+.1f}% ± {row['high'] - row['added']:.1f}"


def cost_outcome(result, labels):
    rows = [row for row in result["rows"] if row["over"] == "without"]
    costs = ", ".join(f"{labels[row['mode']]} {percent(row)}" for row in rows)
    detail = f"{result['step_s']['without'] * 1e3:.2f} ms a step; {costs}" if rows else "no figure"
    more = ["CPU time: " + ", ".join(f"{labels[row['mode']]} {percent(row['cpu'])}" for row in rows)]
    lost = [f"No figure for '{labels.get(mode, mode)}': {why}" for mode, why in result["faults"].items()]
    return Outcome(
        FAILED if failed(result["faults"]) else MEASURED, detail, "\n".join(more * bool(rows) + lost)
    )


def measure_cost(part, options, labels, folder, _machine, seconds):
    log = folder / "job.log"
    command = [PYTHON, ROOT / "tests/benchmarks/overhead.py", part, "--json", "--keep", folder, *options]
    # With a row that failed, the benchmark ends with 1 and still prints the others.
    with contextlib.suppress(JobFailed):
        run_logged(command, log, {}, seconds)
    for line in log.read_text(errors="replace").splitlines():
        if line.startswith(f'{{"{part}"'):
            return cost_outcome(json.loads(line)[part], labels)
    raise JobFailed(f"the benchmark gave no table within {seconds:.0f} s", log)


def measure_memory(case, folder, _machine, seconds):
    """Without the shim, as a job that `estimate` speaks of, and with it."""
    figures = []
    for name, shim in ("plain", False), ("watched", True):
        run_job(dataclasses.replace(case, shim=shim), folder / name, timeout=seconds)
        taken = read_facts(case, folder / name)[0]["outside_bytes"]
        figures.append(", ".join(f"{what}: {size / 2**20:.0f} MiB" for what, size in taken.items()))
    return Outcome(MEASURED, figures[0], f"Under the shim, {figures[1]}")


def checks(rounds):
    def cost(name, part, labels, *options):
        options = ["--sets", "1", "--rounds", str(rounds), "--pinned-rounds", "0", *options]
        return Check(name, functools.partial(measure_cost, part, options, labels), alone=True, seconds=300)

    def memory(name, gpus):
        case = Case(name, f"outside_memory.py {gpus}", [], gpus, alone=True)
        return check_of(case, functools.partial(measure_memory, case))

    return [
        cost("overhead", "gpt2", WATCHERS, "--steps", "5"),
        cost("cost-launch-bound", "launch-bound", CHOICES),
        cost("cost-graph-heavy", "graph-heavy", CHOICES),
        memory("context-memory", 1),
        memory("nccl-memory", 2),
    ]

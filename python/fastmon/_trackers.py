"""Hands a report to the client that the caller made, so fastmon imports no tracker."""

from __future__ import annotations

from typing import Any

from fastmon import _figures


def log_to_wandb(report: dict[str, Any], run: Any, *, rank: int | None = None, history: bool = True) -> None:
    """Puts the counts and the job's figures in the summary of a `wandb.Run`, and the steps in its history."""
    summary = _figures.summary(report, rank)
    if history:
        # On an axis of their own, since the run's own step counter may be far ahead.
        axis = _figures.PREFIX + "step"
        run.define_metric(_figures.PREFIX + "*", step_metric=axis)
        for step in _figures.steps(report):
            run.log({axis: step.step, **step.figures})
    # Last, as each step would replace an average of the same name.
    run.summary.update(summary)


def log_to_tensorboard(report: dict[str, Any], writer: Any) -> None:
    """Adds the steps' figures to a `SummaryWriter` of PyTorch or tensorboardX."""
    for step in _figures.steps(report):
        for name, value in step.figures.items():
            writer.add_scalar(name, value, global_step=step.step, walltime=step.unix_time_s)
    writer.flush()

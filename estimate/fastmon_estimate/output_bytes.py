"""Adds up the bytes that operators write, by which runs with different spreads are compared.

A peak would hide a tensor that is small under the spreads tried and large under another; this sum does not.
"""

from __future__ import annotations

import atexit
import sys
from types import FrameType

import torch

from . import journal, optimizers, spreads
from .calls import Call

_AUTOTUNERS = ("do_bench", "benchmark_gpu")  # Triton's and Inductor's. The clock decides how much they run.
_AT_EXIT = 0

_total = 0
_next_mark = 1


def add(call: Call) -> None:
    """Runs are stopped at different moments, so the sum is noted at marks that every run passes."""
    global _total, _next_mark
    if not spreads.choices or _is_recomputing() or _is_autotuning():
        return
    if spreads.choices + optimizers.updates >= _next_mark:
        _note(_next_mark)
        _next_mark += 1 + _next_mark // 8  # Ever rarer, to keep the journal short.
    _total += sum(tensor.numel() * tensor.element_size() for tensor in call.outputs)


def _is_recomputing() -> bool:
    """Activation checkpointing repeats a pass only as far as it must, so its last expert does less."""
    return bool(torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1)


def _is_autotuning() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name not in _AUTOTUNERS:
        frame = frame.f_back
    return frame is not None


@atexit.register
def _note(mark: int = _AT_EXIT) -> None:
    journal.note("output-bytes", f"{mark} {_total}")

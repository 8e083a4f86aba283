"""Which candidates win a choice by score, such as a router's `topk`, when no score is known.

The first run spreads the rows evenly. That is only one possible outcome, so where it reaches the script,
estimate/command/variants.cpp runs the job again with the uneven spreads here.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from . import journal, optimizers, variant

_KEPT_ROWS = 2  # Not one: PyTorch skips some copies of a single row, and `squeeze` drops its dimension.
_ROWS_FOR_ONE_KEPT = 16  # With fewer, the kept rows would visibly shrink the favourites' shares.

choices = 0  # Made so far.


def choose(rows: int, each: int, candidates: int) -> Any:
    """For every row, the indices of `each` different candidates."""
    global choices
    choices += 1
    row, ranking = torch.arange(rows, device="cpu")[:, None], torch.arange(each, device="cpu")
    stride = each if each < candidates else 1  # The script may keep any first few of a whole ranking.
    if not variant.SKEWED and not variant.RAMP:
        return (row * stride + ranking) % candidates
    leaders = _skewed_leaders(row, candidates, stride) if variant.SKEWED else _ramp_leaders(row, candidates)
    shift = _turn() * stride + _rotation(candidates) * variant.ROTATED
    return (_led_by(leaders, ranking) + shift) % candidates


def _skewed_leaders(row: Any, candidates: int, stride: int) -> Any:
    """Candidate 0 leads nearly all rows. Where rows abound the others keep a few, and so their gradients."""
    kept = _KEPT_ROWS * candidates
    if len(row) < kept or len(row) * stride < _ROWS_FOR_ONE_KEPT * kept:
        return torch.zeros_like(row)
    return row // _KEPT_ROWS * (row < kept)


def _ramp_leaders(row: Any, candidates: int) -> Any:
    """Candidate 0 leads half of the rows. Of the rest, each candidate leads more than the one before it."""
    return (((2 * row.double() + 1) / len(row) - 1).clamp(min=0).sqrt() * candidates).long()


def _led_by(leaders: Any, ranking: Any) -> Any:
    """The ranking once for each leader, which swaps places with candidate 0."""
    return torch.where(ranking == 0, leaders, ranking * (ranking != leaders))


def _turn() -> int:
    """The favourites take turns. In training a turn is a step: checkpointing must get one choice twice."""
    return optimizers.updates if optimizers.exist() or torch.is_grad_enabled() else choices


def _rotation(candidates: int) -> int:
    """About half a turn, so all shares change much. Being coprime, it maps no subset onto itself."""
    return next(shift for shift in itertools.count(candidates // 2) if math.gcd(shift, candidates) == 1)


def note_use() -> None:
    """A value that may follow from a choice has set a shape, or reached the host."""
    if choices:
        journal.note("spread", journal.place())

"""What an operator's result derives from, and whether a stand-in among its operands still bounds it.

A mask that is taken as all true gives the highest count, but after `1 - mask` the lowest.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from . import values
from .calls import Call
from .values import FIXED, LOOSE, SPREAD, STAND_IN

_GATHERS = {"index", "index_select", "gather", "masked_select"}
_SCALINGS = {"mul", "div", "floor_divide"}
# Their results never fall as any operand rises, or as the first does.
_RISE_WITH_ALL = {
    *("copy", "cat", "sum", "count_nonzero", "cumsum", "mean", "add", "mul", "any", "all"),
    *("max", "amax", "maximum", "min", "amin", "minimum", "clamp", "clamp_min", "clamp_max"),
    *("ceil", "floor", "round", "logical_and", "logical_or", "bitwise_and", "bitwise_or"),
}
_RISE_WITH_FIRST = {"sub", "gt", "ge", "flip", "roll", *_SCALINGS, *_GATHERS}


def of_result(call: Call, origins: dict[int, int]) -> int:
    """`origins` are those of the call's inputs, by their ids."""
    origin = functools.reduce(operator.or_, origins.values(), FIXED)
    if not origin & STAND_IN:
        return origin
    first = call.given.get("self")
    if call.name in _GATHERS and origins.get(id(first), FIXED) & SPREAD:
        return origins[id(first)]  # Whichever tokens are taken, they are spread alike.
    only_first = all(key == id(first) for key, own in origins.items() if own & STAND_IN)
    rises = call.name in _RISE_WITH_ALL or (call.name in _RISE_WITH_FIRST and only_first)
    factors = call.given.values() if call.name in _SCALINGS else [call.given.get("alpha")]
    return origin if rises and not any(map(_has_negatives, factors)) else origin | LOOSE


def _has_negatives(factor: Any) -> bool:
    if not isinstance(factor, torch.Tensor):
        return isinstance(factor, (int, float)) and factor < 0
    if not factor.dtype.is_signed or factor.is_complex():
        return False
    constant = values.constant_in(factor)
    return bool(((values.on_host(factor) if constant is None else constant) < 0).any())

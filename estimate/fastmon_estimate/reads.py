"""What the script gets when it reads from the device, and which of its reads were of made-up values.

The command runs the job again with other answers to those, to learn whether its memory depends on them.
A read is of a `flag` for a branch, of a `count` that the worst case gave, or of a `number` that is unknown.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import journal, spreads, values, variant
from .calls import Call
from .values import ASSUMED, LOOSE, UNKNOWN

_MOST_ELEMENTS = 1 << 22  # More is a tensor on its way to a file or to the host's memory.
_OTHER_INTEGER = 256


class _Thread(threading.local):
    in_item = False
    item_origin = 0


_thread = _Thread()


def _note(kind: str) -> None:
    journal.note(f"read-{kind}", journal.place())


def is_read(call: Call) -> bool:
    if call.name == "copy":
        return bool(not call.given["self"].is_cuda)
    return call.name in ("_local_scalar_dense", "equal")


def answer(call: Call) -> Any:
    if call.name == "equal":  # Otherwise the reads inside it have answered.
        known = not any(values.origin_of(tensor) & (UNKNOWN | ASSUMED) for tensor in call.inputs)
        return call.repeat_on_host(values.on_host) if known else call.result
    value = _value_of(call.inputs[0])
    if value is None:
        return call.result
    return call.result.copy_(value) if call.name == "copy" else value.item()


def _value_of(tensor: Any) -> Any:
    """None leaves what the null GPU has given."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda or not 0 < tensor.numel() <= _MOST_ELEMENTS:
        return None
    origin = values.origin_of(tensor)
    known = None if origin & UNKNOWN else values.on_host(tensor)
    is_made_up = origin & (UNKNOWN | ASSUMED)
    if is_made_up and _thread.in_item and tensor.is_floating_point():
        _thread.item_origin = origin
        return known
    is_flag = tensor.dtype == torch.bool and tensor.numel() == 1
    if known is not None and not is_flag:
        spreads.note_use()  # Whatever its origin, since counts lose theirs in a collective.
    if not is_made_up:
        return known
    if known is None and tensor.dtype != torch.bool:
        return _unknown_numbers(tensor)
    _note("flag" if is_flag else "count")
    if known is None:
        known = torch.full(tensor.shape, not is_flag, device="cpu")
    elif not is_flag and tensor.numel() == 1 and origin & LOOSE:
        _note("number")  # It may be higher as well as lower.
        known = known + _OTHER_INTEGER * variant.OTHER_NUMBERS
    return (known == 0).to(tensor.dtype) if variant.OTHER_CHOICES else known


def _unknown_numbers(tensor: Any) -> Any:
    if tensor.dtype == torch.uint8 and tensor.numel() > 1:  # Raw bytes, such as a storage that is saved.
        return None
    _note("number")
    if not variant.OTHER_NUMBERS:
        return None
    if tensor.is_floating_point():  # They pass for losses, scores and probabilities.
        return torch.linspace(0.9, 0.1, tensor.numel(), device="cpu").view(tensor.shape)
    return torch.full(tensor.shape, _OTHER_INTEGER if tensor.numel() == 1 else 1, device="cpu").to(
        tensor.dtype
    )


def watch_item(item: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(item)
    def watched_item(tensor: Any) -> Any:
        _thread.in_item, _thread.item_origin = True, 0
        try:
            value = item(tensor)
        finally:
            _thread.in_item = False
        return _made_up(value, _thread.item_origin) if _thread.item_origin else value

    return watched_item


class MadeUpFloat(float):
    """Nearly every script reads its loss. That counts only once it decides a branch or becomes an integer."""

    origin = UNKNOWN
    __hash__ = float.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    def __bool__(self) -> bool:
        return _branch(float(self) != 0)

    def __round__(self, digits: Any = None) -> Any:
        return _integer(self, round) if digits is None else _made_up(round(float(self), digits), self.origin)


def _made_up(value: Any, origin: int) -> Any:
    if type(value) is not float:
        return value
    number = MadeUpFloat(value)
    number.origin = origin
    return number


def _branch(outcome: bool) -> bool:
    _note("flag")
    return outcome != variant.OTHER_CHOICES


def _integer(number: MadeUpFloat, convert: Callable[[float], int]) -> int:
    value = convert(float(number))
    if number.origin & (UNKNOWN | LOOSE):
        _note("number")
        value += _OTHER_INTEGER * variant.OTHER_NUMBERS
    if number.origin & UNKNOWN:
        return value
    spreads.note_use()
    _note("count")
    return int(value == 0) if variant.OTHER_CHOICES else value


def _arithmetic(method: Callable[..., Any]) -> Callable[..., Any]:
    def calculate(number: MadeUpFloat, *others: Any) -> Any:
        origins = [one.origin for one in (number, *others) if isinstance(one, MadeUpFloat)]
        return _made_up(method(number, *others), functools.reduce(operator.or_, origins))

    return calculate


def _comparison(method: Callable[..., Any]) -> Callable[..., Any]:
    def compare(number: MadeUpFloat, other: Any) -> Any:
        outcome = method(number, other)
        is_certain = outcome is NotImplemented or other is number or abs(float(other)) == math.inf
        return outcome if is_certain else _branch(outcome)

    return compare


def _conversion(convert: Callable[[float], int]) -> Callable[..., Any]:
    return lambda number: _integer(number, convert)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(MadeUpFloat, _method, _arithmetic(getattr(float, _method)))
for _method in ("__neg__", "__abs__"):
    setattr(MadeUpFloat, _method, _arithmetic(getattr(float, _method)))
for _method in ("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"):
    setattr(MadeUpFloat, _method, _comparison(getattr(float, _method)))
for _convert in (int, math.trunc, math.floor, math.ceil):
    setattr(MadeUpFloat, f"__{_convert.__name__}__", _conversion(_convert))


def teach_yaml(yaml: Any) -> None:
    """It looks types up exactly."""
    for dumper in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
        dumper.add_representer(MadeUpFloat, lambda own, number: own.represent_float(float(number)))

"""Repeats operators on the host, where their operands are known and small: ids, masks, counts and offsets.

What derives from weights is never known. Where such values would set a shape, the worst case stands in:
a mask selects all, and all elements are distinct. spreads.py decides a choice by score.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from . import journal, origins, spreads, values, variant
from .calls import Call, tensors_in
from .values import ASSUMED, DATA, FINITE, FIXED, LOOSE, SPREAD, STAND_IN, UNKNOWN

# Elements of one tensor. Routing needs tokens × choices × experts.
_MOST_FLOATS, _MOST_INTEGERS, _MOST_ROUTED = 1 << 16, 1 << 22, 1 << 25

_CHOICES = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "multinomial"}
_SELECTIONS = {"nonzero", "masked_select", "index"}
_COUNTS = {"sum", "count_nonzero"}
_DISTINCT = {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}

_true_counts: dict[str, int] = {}  # By place in the script.


def follow(call: Call) -> None:
    if call.name == "_amp_foreach_non_finite_check_and_unscale":
        call.outputs = call.given["self"]  # It finds no overflow.
    call.outputs = [tensor for tensor in call.outputs if tensor.is_cuda and tensor.layout == torch.strided]
    if not call.outputs:
        return
    if call.name == "nonzero":
        _select(call)
    elif call.name in _DISTINCT:
        _find_distinct(call)
    elif not (_assume_finite(call) or _compute(call)):
        for tensor in call.outputs:
            values.forget(tensor)
        if call.name in _CHOICES:
            _spread(call)


def _is_affordable(tensors: list[Any], origin: int) -> bool:
    def most(tensor: Any) -> int:
        return (
            _MOST_ROUTED
            if origin & ASSUMED
            else _MOST_FLOATS
            if tensor.is_floating_point()
            else _MOST_INTEGERS
        )

    return all(
        tensor.numel() <= most(tensor)
        and (not tensor.is_cuda or tensor.untyped_storage().nbytes() <= _MOST_ROUTED * tensor.element_size())
        for tensor in tensors
    )


def _is_mask(tensor: Any) -> bool:
    return bool(tensor.dtype == torch.bool and tensor.is_cuda)


def _all_true(mask: Any) -> Any:
    return torch.ones((), dtype=mask.dtype, device="cpu").expand(mask.shape)


def _takes_worst_case(origin: int) -> bool:
    """A later batch may select more than this one. Routing and constants select what they select."""
    return bool(origin & (UNKNOWN | LOOSE) or (origin & DATA and not variant.TRUE_MASKS))


def _note_override(origin: int) -> None:
    """The worst case replaces contents that are known, so another run can try those."""
    if not origin & (UNKNOWN | LOOSE):
        journal.note("overrode")


def _selects_all(mask: Any, origin: int) -> bool:
    # An extension's kernel may have filled what is still all zeros here.
    blank = origin == FIXED and not variant.TRUE_MASKS and not _any(mask)
    return blank or _takes_worst_case(origin)


def _any(mask: Any) -> bool:
    constant = values.constant_in(mask)
    return bool((values.on_host(mask) if constant is None else constant).any())


def _is_taken_as_true(call: Call, tensor: Any, origin: int) -> bool:
    if not _is_mask(tensor):
        return False
    if call.name in _SELECTIONS:  # As the nonzero inside it has decided.
        return (call.name != "index" or tensor is not call.given["self"]) and _selects_all(tensor, origin)
    if call.name in ("all", "_is_all_true"):  # So that the script's checks pass.
        return bool(origin & UNKNOWN)
    if tensor.numel() == 1:  # A flag, such as that of an overflow.
        return False
    if call.name in _COUNTS:
        return _takes_worst_case(origin)
    return bool(origin & UNKNOWN) and call.name in ("copy", "cumsum") and not _is_mask(call.outputs[0])


def _compute(call: Call) -> bool:
    given, true = {}, set()
    for tensor in call.inputs:
        own = UNKNOWN if tensor.requires_grad or tensor.layout != torch.strided else values.origin_of(tensor)
        if _is_taken_as_true(call, tensor, own):
            _note_override(own)
            own = STAND_IN
            true.add(id(tensor))
        if own & UNKNOWN:
            return False
        given[id(tensor)] = own
    if torch.Tag.nondeterministic_seeded in call.operator.overload.tags or any(
        map(_is_learned, call.outputs)
    ):
        return False
    try:
        origin = origins.of_result(call, given)
        return _compute_constant(call, origin, true) or _compute_whole(call, origin, true)
    except (RuntimeError, IndexError, TypeError, ValueError):  # The host may lack the kernel.
        return False


def _is_learned(tensor: Any) -> bool:
    """A weight or a gradient. Autograd does not add in place to a gradient whose storage is kept."""
    in_backward = torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()
    return bool(tensor.requires_grad or (in_backward and tensor.is_floating_point()))


def _compute_constant(call: Call, origin: int, true: set[int]) -> bool:
    """One element stands for a tensor that is filled with it, whatever the size."""
    if len(call.outputs) != 1 or not values.is_whole(output := call.outputs[0]):
        return False
    elementwise = torch.Tag.pointwise in call.operator.overload.tags or call.name in ("copy", "fill", "zero")
    if not elementwise and call.name not in {"any", "all", *_COUNTS}:
        return False

    def element(tensor: Any, value: Any) -> Any:
        return torch.full([1] * tensor.dim(), value, dtype=tensor.dtype, device="cpu")

    operands = {
        id(one): element(one, True) if id(one) in true else values.constant_in(one) for one in call.inputs
    }
    if any(operand is None for operand in operands.values()):
        return False
    value = call.repeat_on_host(
        lambda one: operands[id(one)] if id(one) in operands else element(one, 0)
    ).item()
    values.fill(
        output, value * (call.inputs[0].numel() // output.numel()) if call.name in _COUNTS else value, origin
    )
    return True


def _compute_whole(call: Call, origin: int, true: set[int]) -> bool:
    if not _is_affordable(call.inputs + call.outputs, origin):
        return False

    def operand_for(tensor: Any) -> Any:
        operand = _all_true(tensor) if id(tensor) in true else values.on_host(tensor)
        return operand.double() if call.name == "histc" and not call.changed else operand  # It needs floats.

    results = call.repeat_on_host(operand_for)
    pairs = list(zip(call.returned, tensors_in([results])))
    if any(tensor.shape != value.shape for tensor, value in pairs):
        return False
    for tensor in call.changed:
        values.written(tensor, origin)
    for tensor, value in pairs:
        if not any(tensor is one for one in call.changed):
            values.store(tensor, value, origin)
    return True


def _assume_finite(call: Call) -> bool:
    """isnan, isinf and isfinite, of which the last two are made of comparisons."""
    if call.name not in ("isnan", "isposinf", "isneginf", "eq", "ne") or not values.is_whole(call.outputs[0]):
        return False
    tensor, other = call.given["self"], call.given.get("other", math.inf)
    if not (other is tensor or (isinstance(other, float) and math.isinf(other))):
        return False
    if not values.origin_of(tensor) & UNKNOWN:
        return False
    values.fill(call.outputs[0], call.name == ("eq" if other is tensor else "ne"), FINITE)
    return True


def _spread(call: Call) -> None:
    scores, chosen = call.given["self"], call.outputs[-1]
    gives_indices = len(call.outputs) == 2 or call.name in ("argmax", "argmin", "multinomial")
    if not gives_indices or scores.dim() == 0 or chosen.numel() == 0 or not _is_affordable([chosen], FIXED):
        return
    dim = call.given.get("dim", None if call.name.startswith("arg") else -1)
    candidates = scores.numel() if dim is None else scores.size(dim)
    target = values.on_host(chosen)
    is_ranked = dim is not None and chosen.dim() == scores.dim() and not call.given.get("replacement")
    target = target.movedim(dim, -1) if is_ranked else target[..., None]
    each = target.size(-1)
    target.copy_(spreads.choose(target.numel() // each, each, candidates).view(target.shape))
    values.written(chosen, SPREAD)


def _note_shape(origin: int, is_worst: bool) -> None:
    if is_worst:
        _note_override(origin)
    elif origin & SPREAD:
        spreads.note_use()
    if is_worst or (origin & ASSUMED and not origin & DATA):
        journal.note("worst-case", journal.place())


def _note_count(origin: int, count: int) -> None:
    """Where the worst case cannot be taken, only a count that never changes is known."""
    place = journal.place() if variant.TRUE_MASKS and origin & DATA else ""
    if place and _true_counts.setdefault(place, count) != count:
        journal.note("doubt", f"a mask at {place} varies, and the script fails where masks select all")


def _select(call: Call) -> None:
    """nonzero, by which PyTorch also indexes with a mask. Its kernel has found nothing."""
    mask, indices = call.given["self"], call.outputs[0]
    origin = values.origin_of(mask)
    selects_all = mask.numel() > 0 and _selects_all(mask, origin)
    _note_shape(origin, selects_all)
    found = None
    if not selects_all:
        found = values.on_host(mask).nonzero() if _any(mask) else torch.empty(0, mask.dim(), device="cpu")
    elif mask.numel() <= _MOST_INTEGERS:
        found, origin = _all_true(mask).nonzero(), STAND_IN
    count = mask.numel() if found is None else len(found)
    _note_count(origin, count)
    indices.resize_(mask.dim(), count).as_strided_((count, mask.dim()), (1, count))  # CUDA's layout.
    if found is not None:
        values.store(indices, found, origin)


def _find_distinct(call: Call) -> None:
    tensor = call.given["self"]
    origin = values.origin_of(tensor)
    all_distinct = _takes_worst_case(origin) or bool(origin & STAND_IN)
    _note_shape(origin, all_distinct)
    if not all_distinct:
        results = call.repeat_on_host(values.on_host)
    elif tensor.numel() <= _MOST_ROUTED:
        origin = STAND_IN
        results = call.repeat_on_host(lambda one: torch.arange(one.numel(), device="cpu").view(one.shape))
    else:
        journal.note("doubt", f"the distinct values of too large a tensor set a shape at {journal.place()}")
        return
    _note_count(origin, len(results[0]))
    for output, value in zip(call.outputs, results):
        values.store(output.resize_(value.shape), value, origin)

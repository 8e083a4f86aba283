"""What PyTorch's optimizers know sooner or better than the trace: their updates, and their weights."""

from __future__ import annotations

import sys
import weakref

from . import imports, journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

updates = 0

_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_updated: set[int] = set()  # Optimizers.
_sizes: dict[int, int] = {}  # By weight. A DTensor's is that of all its shards, without their padding.
_trained: set[int] = set()  # Weights that have had a gradient.
_used: set[int] = set()  # The storages of weights that a forward pass has read.
_idle = (0, 0, 0)  # As last noted.
_all_trained = False


def install(module: Any) -> None:
    imports.before_call(module.Optimizer, "__init__", _note_optimizer)
    module.register_optimizer_step_pre_hook(_note_gradients)
    module.register_optimizer_step_post_hook(_note_update)


def exist() -> bool:
    return len(_optimizers) > 0


def note_use(operands: list[Any]) -> None:
    for tensor in operands:
        if tensor.requires_grad and (tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)):
            _used.add(sys.modules["torch"]._C._storage_address(tensor))


def _note_optimizer(optimizer: Any, *_: object, **__: object) -> None:
    global _all_trained
    journal.note("optimizer")  # Until its first update, a job that trains looks like one that only evaluates.
    _optimizers.add(optimizer)
    _all_trained = False


def _weights_of(optimizer: Any) -> list[Any]:
    groups = getattr(optimizer, "param_groups", ())
    return [weight for group in groups for weight in group["params"] if weight.requires_grad]


def _note_gradients(optimizer: Any, *_: object) -> None:
    global _all_trained
    if sys.modules["torch"].compiler.is_compiling():
        return
    for weight in _weights_of(optimizer):
        if weight.grad is not None:
            _trained.add(id(weight))
        elif id(weight) not in _trained:
            _all_trained = False


def _note_update(optimizer: Any, *_: object) -> None:
    global updates
    if sys.modules["torch"].compiler.is_compiling():
        return
    updates += 1
    _note_gradients(optimizer)  # A closure computes them within the step.
    if not _all_trained:
        _note_idle_weights(optimizer)
    if id(optimizer) in _updated:
        journal.note("updated-twice")
        return
    _updated.add(id(optimizer))
    _sizes.update({id(weight): weight.numel() for weight in _weights_of(optimizer)})
    journal.note("trains", sum(_sizes.values()))


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _bytes_of(tensors: Any) -> int:
    return sum(_local(one).numel() * one.element_size() for one in tensors if hasattr(one, "element_size"))


def _was_used(weight: Any) -> bool:
    try:
        return sys.modules["torch"]._C._storage_address(_local(weight)) in _used
    except RuntimeError:  # It has no storage.
        return False


def _note_idle_weights(updated: Any) -> None:
    """Those with no gradient yet: their elements, how many of these no pass has read, and bytes to come."""
    global _all_trained, _idle
    held = {id(weight): weight for optimizer in list(_optimizers) for weight in _weights_of(optimizer)}
    idle = [weight for key, weight in held.items() if key not in _trained and not weight.is_meta]
    states = [(weight, state) for weight, state in updated.state.items() if isinstance(state, dict) and state]
    state_bytes = sum(_bytes_of(state.values()) for _, state in states)
    state_per_byte = state_bytes / max(_bytes_of(weight for weight, _ in states), 1)
    figures = (
        sum(weight.numel() for weight in idle),
        sum(weight.numel() for weight in idle if not _was_used(weight)),
        round(_bytes_of(idle) * (1 + state_per_byte)),
    )
    if figures != _idle:
        journal.note("idle", " ".join(map(str, (*figures, updates))))  # The journal drops a repeated line.
    _idle, _all_trained = figures, not idle

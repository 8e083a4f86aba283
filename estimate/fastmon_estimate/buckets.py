"""Gives DDP the higher of its two possible peaks.

DDP makes its buckets anew in its second step. PyTorch keeps the old ones until NCCL's watchdog, which looks
ten times a second, has seen their all-reduce end. Here they always stay through that step, and no longer.
"""

from __future__ import annotations

import contextlib
import weakref

from . import imports, optimizers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_models: weakref.WeakSet[Any] = weakref.WeakSet()
_first_pass: set[int] = set()  # Reducers that have begun to train, and still have their first buckets.
_first_buckets: dict[int, Any] = {}
_updates_at_rebuild: list[int] = []
_watching = False


def install(ddp: Any) -> None:
    from torch._compile import _disable_dynamo

    imports.before_call(ddp.DistributedDataParallel, "_ddp_init_helper", _note_model)
    if hasattr(ddp.dist.ProcessGroup, "_wait_for_pending_works"):  # By which a script frees them itself.
        imports.before_call(
            ddp.dist.ProcessGroup, "_wait_for_pending_works", lambda _: _first_buckets.clear()
        )
    rebuild = ddp.dist.Reducer._rebuild_buckets

    def rebuild_before_forward(reducer: Any) -> Any:
        _release_after_step()
        rebuilt = rebuild(reducer)
        if rebuilt:
            _first_pass.discard(id(reducer))
            _updates_at_rebuild[:] = [optimizers.updates]
        elif any(getattr(model, "reducer", None) is reducer and _will_rebuild(model) for model in _models):
            _first_pass.add(id(reducer))
        return rebuilt

    ddp.dist.Reducer._rebuild_buckets = _disable_dynamo(rebuild_before_forward)


def _release_after_step() -> None:
    """Without an optimizer, a step is one pass."""
    if not _updates_at_rebuild or (optimizers.exist() and optimizers.updates == _updates_at_rebuild[0]):
        return
    _updates_at_rebuild.clear()
    _first_buckets.clear()
    for model in _models:
        with contextlib.suppress(AttributeError, RuntimeError):  # Only NCCL has a watchdog.
            model.process_group._wait_for_pending_works()


def _will_rebuild(model: Any) -> bool:
    return not model._has_rebuilt_buckets and (model.static_graph or not model.find_unused_parameters)


def _note_model(model: Any, *_: Any, **__: Any) -> None:
    global _watching
    _models.add(model)
    if not _watching:
        _watching = True
        _keep_what_is_reduced()


def _keep_what_is_reduced() -> None:
    import torch

    from . import operators

    def all_reduce(keys: Any, tensors: list[Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if _first_pass and torch._C._current_graph_task_id() != -1:
            own = torch.distributed.ProcessGroup.unbox(group)
            if any(model.process_group == own and _will_rebuild(model) for model in _models):
                _first_buckets.update({id(tensor): tensor for tensor in tensors})
        passed_on = operators.below(keys)
        return torch.ops.c10d.allreduce_.default.redispatch(passed_on, tensors, group, *args, **kwargs)

    operators.register("c10d", "allreduce_", all_reduce)

"""Takes the chance out of DDP's peak.

DDP makes its buckets anew in its second step. PyTorch keeps the old ones until NCCL's watchdog, which looks
ten times a second, has seen their all-reduce end. Waiting for that gives every estimate the same peak.
"""

from __future__ import annotations

import contextlib
import weakref

from . import imports, journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_models: weakref.WeakSet[Any] = weakref.WeakSet()


def install(ddp: Any) -> None:
    from torch._compile import _disable_dynamo

    imports.before_call(ddp.DistributedDataParallel, "_ddp_init_helper", _note_buckets)
    rebuild = ddp.dist.Reducer._rebuild_buckets

    def rebuild_after_watchdog(reducer: Any) -> Any:
        if journal.has("updated-twice"):  # A model that is not trained never does.
            _models.clear()
        for model in filter(_will_rebuild, _models):
            with contextlib.suppress(RuntimeError):  # Only NCCL has a watchdog.
                model.process_group._wait_for_pending_works()
        return rebuild(reducer)

    ddp.dist.Reducer._rebuild_buckets = _disable_dynamo(rebuild_after_watchdog)


def _will_rebuild(model: Any) -> bool:
    return not model._has_rebuilt_buckets and (model.static_graph or not model.find_unused_parameters)


def _note_buckets(model: Any, parameters: Any, *_: Any, **__: Any) -> None:
    _models.add(model)
    journal.note("buckets", sum(weight.numel() * weight.element_size() for weight in parameters))

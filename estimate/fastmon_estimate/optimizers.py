"""What PyTorch's optimizers know sooner or better than the trace: their updates, and their weights' sizes."""

from __future__ import annotations

import sys

from . import imports, journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_updated: set[int] = set()  # Optimizers.
_sizes: dict[int, int] = {}  # By weight. A DTensor's is that of all its shards, without their padding.


def install(module: Any) -> None:
    # Until its first update, a job that trains looks like one that only evaluates.
    imports.before_call(module.Optimizer, "__init__", lambda *_, **__: journal.note("optimizer"))
    module.register_optimizer_step_post_hook(_note_update)


def _note_update(optimizer: Any, *_: object) -> None:
    if sys.modules["torch"].compiler.is_compiling():
        return
    if id(optimizer) in _updated:
        journal.note("updated-twice")
        return
    _updated.add(id(optimizer))
    for group in optimizer.param_groups:
        _sizes.update({id(weight): weight.numel() for weight in group["params"] if weight.requires_grad})
    journal.note("trains", sum(_sizes.values()))

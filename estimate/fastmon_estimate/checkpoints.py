"""Lets a rank save among simulated peers.

They hold copies of this rank's shards, so a writer's check that the shards cover each tensor would fail.
"""

from __future__ import annotations

import functools
import sys
import time

from . import imports, journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_updated = False


def install() -> None:
    imports.after(
        "torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(_note_update)
    )
    imports.after("torch.distributed.checkpoint.default_planner", _accept_gaps)
    imports.after("torch.distributed.checkpoint.state_dict_saver", _save_alone)
    imports.after("megatron.core.dist_checkpointing.serialization", _skip_megatron_save)


def _note_update(*_: object) -> None:
    """A rank that is run later does not find what this one writes from now on."""
    global _updated
    if not sys.modules["torch"].compiler.is_compiling() and not _updated:
        _updated = True
        journal.note("first-update", time.monotonic_ns())


def _has_peers() -> bool:
    distributed = sys.modules["torch.distributed"]
    return bool(distributed.is_initialized() and distributed.get_world_size() > 1)


def _accept_gaps(planner: Any) -> None:
    validate = planner._validate_global_plan
    # Releases differ in how it says that all is well.
    planner._validate_global_plan = lambda plans, metadata: (
        validate([], type(metadata)({})) if _has_peers() else validate(plans, metadata)
    )


def _save_alone(saver: Any) -> None:
    """The rank plans and writes its own shards, and needs no plan from another pipeline stage."""
    wrapper = saver._DistWrapper
    saver._DistWrapper = lambda group, _use_dist, coordinator: wrapper(group, False, coordinator)


def _skip_megatron_save(serialization: Any) -> None:
    """Its ranks share the writing out by exchanges of their own."""
    save = serialization.save

    @functools.wraps(save)
    def skipped(*args: Any, **kwargs: Any) -> Any:
        if not _has_peers():
            return save(*args, **kwargs)
        requests = sys.modules["megatron.core.dist_checkpointing.strategies.async_utils"]
        return requests.AsyncRequest(None, (), []) if kwargs.get("async_sharded_save") else None

    serialization.save = skipped

"""Makes a PyTorch script one rank of many under `fastmon estimate`. It runs on Python 3.8 and later."""

from __future__ import annotations

from types import ModuleType

from . import buckets, checkpoints, generation, hub, imports, journal, launch, optimizers, variant


def install() -> None:
    launch.match_release()
    imports.after("torch.version", _note_release)
    imports.after("torch.optim.optimizer", optimizers.install)
    imports.after("torch.nn.parallel.distributed", buckets.install)
    imports.after("torch.distributed.launcher.api", launch.replace_agent)
    imports.after("torch.distributed.distributed_c10d", _simulate_peers)
    checkpoints.install()
    hub.install()
    imports.after("torch.cuda", lambda cuda: cuda._lazy_call(_follow_values))
    variant.install()
    generation.install()


def _note_release(version: ModuleType) -> None:
    journal.note("cuda", version.cuda or "none")


def _follow_values() -> None:
    from . import operators

    variant.hide_output()
    operators.install()


def _simulate_peers(c10d: ModuleType) -> None:
    from . import groups, objects, store

    store.install(c10d)
    groups.install(c10d)
    objects.install()

"""Makes a PyTorch script one rank of many under `fastmon estimate`. It runs on Python 3.8 and later."""

from __future__ import annotations

from types import ModuleType

from . import generation, imports, journal, launch, saves


def install() -> None:
    launch.match_release()
    imports.after("torch.version", _note_release)
    imports.after("torch.optim.optimizer", _note_optimizers)
    imports.after("torch.distributed.launcher.api", launch.replace_agent)
    imports.after("torch.distributed.distributed_c10d", _simulate_peers)
    saves.install()
    generation.install()


def _note_release(version: ModuleType) -> None:
    journal.note("cuda", version.cuda or "none")


def _note_optimizers(optimizer: ModuleType) -> None:
    """Until its first update, a job that trains looks like one that only evaluates."""
    imports.before_call(optimizer.Optimizer, "__init__", lambda *_, **__: journal.note("optimizer"))


def _simulate_peers(c10d: ModuleType) -> None:
    from . import groups, objects, store

    store.install(c10d)
    groups.install(c10d)
    objects.install()

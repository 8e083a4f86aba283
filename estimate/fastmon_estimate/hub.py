"""The Hugging Face Hub's client, which is offline under the guard.

A script that publishes its model still gets an estimate, and one that needs a download is told why it failed.
"""

from __future__ import annotations

import sys

from . import imports, journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    imports.after("huggingface_hub.errors", _note_misses)
    imports.after("huggingface_hub.hf_api", _pretend_to_publish)


def _note_misses(errors: Any) -> None:
    for name in ("OfflineModeIsEnabled", "LocalEntryNotFoundError"):
        if hasattr(errors, name):
            imports.before_call(getattr(errors, name), "__init__", lambda *_, **__: journal.note("needs-hub"))


def _create_repo(_api: Any, repo_id: str, **_: Any) -> Any:
    return sys.modules["huggingface_hub.hf_api"].RepoUrl(repo_id if "/" in repo_id else f"estimate/{repo_id}")


def _upload(*_: Any, **__: Any) -> Any:
    from concurrent.futures import Future

    future: Future[None] = Future()
    future.set_result(None)
    return future


def _pretend_to_publish(module: Any) -> None:
    for name, stand_in in (
        ("create_repo", _create_repo),
        ("upload_folder", _upload),
        ("create_commit", _upload),
    ):
        setattr(module.HfApi, name, stand_in)
        setattr(module, name, getattr(module.api, name))  # The functions are one object's methods.

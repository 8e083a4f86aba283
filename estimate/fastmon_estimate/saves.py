"""Tells the guard (analyzer/guard) that the script is about to save, before the save has done anything.

The guard then lets the save happen, holds the thread for good, or has the save discarded.
"""

from __future__ import annotations

import errno
import functools
import os
import sys
from _thread import get_ident

from . import imports, journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    Arguments = dict[str, Any]


class Save:
    """A function that saves.

    `destination` gives a path, or words for a place that is none, or None if nothing leaves the process.
    A discarded save returns `instead` without running. One that has none runs, as the script may rename or
    load its files, and the guard removes them in the end. Nothing can undo a `remote` one, so it never runs.
    """

    def __init__(
        self,
        function: str,
        destination: Callable[[Arguments], str | None],
        instead: Callable[[Arguments], Any] | None = None,
        remote: bool = False,
    ) -> None:
        self.function, self.destination, self.instead, self.remote = function, destination, instead, remote


def path_in(*names: str) -> Callable[[Arguments], str | None]:
    def destination(arguments: Arguments) -> str | None:
        for value in map(arguments.get, names):
            path = value if isinstance(value, os.PathLike) else getattr(value, "name", value)
            if isinstance(path, (str, bytes, os.PathLike)):
                return os.path.abspath(os.fsdecode(path))
        return None

    return destination


def folder_in(*names: str) -> Callable[[Arguments], str]:
    return lambda arguments: path_in(*names)(arguments) or "a checkpoint"


def trainer_folder(arguments: Arguments) -> str:
    return os.path.abspath(str(arguments.get("output_dir") or arguments["self"].args.output_dir))


def hub(_arguments: Arguments) -> str:
    return "an upload to the Hugging Face Hub"


def nothing(_arguments: Arguments) -> None:
    return None


def finished(_arguments: Arguments) -> Any:
    from concurrent.futures import Future

    future: Future[None] = Future()
    future.set_result(None)
    return future


def finished_async_save(arguments: Arguments) -> Any:
    if arguments.get("async_stager") is None:
        return finished(arguments)
    response = sys.modules["torch.distributed.checkpoint.state_dict_saver"].AsyncSaveResponse
    return response(finished(arguments), finished(arguments))


def empty_request(arguments: Arguments) -> Any:
    requests = sys.modules["megatron.core.dist_checkpointing.strategies.async_utils"]
    return requests.AsyncRequest(None, (), []) if arguments.get("async_sharded_save") else None


def unmade_repository(arguments: Arguments) -> Any:
    name = arguments["repo_id"]
    return sys.modules["huggingface_hub.hf_api"].RepoUrl(name if "/" in name else f"estimate/{name}")


HUB_UPLOADS = ["create_commit", "upload_file", "upload_folder", "upload_large_folder", "preupload_lfs_files"]
HUB_CHANGES = ["create_branch", "create_tag", "delete_branch", "delete_tag", "delete_repo", "move_repo"]

# By the module that defines each, so that every other name for it gets the wrapper too.
SAVES = {
    "torch.serialization": [Save("save", path_in("f"))],
    "torch.jit._serialization": [Save("save", path_in("f"))],
    "torch.distributed.checkpoint.state_dict_saver": [
        Save("save", folder_in("checkpoint_id"), nothing),
        Save("save_state_dict", folder_in(), nothing),
        Save("async_save", folder_in("checkpoint_id"), finished_async_save),
    ],
    "safetensors.torch": [Save("save_file", path_in("filename")), Save("save_model", path_in("filename"))],
    "transformers.modeling_utils": [Save("PreTrainedModel.save_pretrained", folder_in("save_directory"))],
    "transformers.trainer": [
        Save("Trainer._save_checkpoint", trainer_folder, nothing),
        Save("Trainer.save_model", trainer_folder, nothing),
    ],
    "peft.peft_model": [Save("PeftModel.save_pretrained", folder_in("save_directory"))],
    "diffusers.models.modeling_utils": [Save("ModelMixin.save_pretrained", folder_in("save_directory"))],
    "diffusers.pipelines.pipeline_utils": [
        Save("DiffusionPipeline.save_pretrained", folder_in("save_directory"))
    ],
    "accelerate.accelerator": [
        Save("Accelerator.save_state", folder_in("output_dir"), lambda given: given.get("output_dir")),
        Save("Accelerator.save_model", folder_in("save_directory")),
    ],
    "deepspeed.runtime.engine": [
        Save("DeepSpeedEngine.save_checkpoint", folder_in("save_dir"), lambda _: True),
        Save("DeepSpeedEngine.save_16bit_model", folder_in("save_dir"), lambda _: True),
    ],
    "megatron.core.dist_checkpointing.serialization": [
        Save("save", folder_in("checkpoint_dir"), empty_request)
    ],
    "lightning.pytorch.trainer.trainer": [Save("Trainer.save_checkpoint", path_in("filepath"))],
    "pytorch_lightning.trainer.trainer": [Save("Trainer.save_checkpoint", path_in("filepath"))],
    "huggingface_hub.hf_api": [
        Save("HfApi.create_repo", nothing, unmade_repository, remote=True),
        *(Save(f"HfApi.{name}", nothing, nothing, remote=True) for name in HUB_CHANGES),
        *(Save(f"HfApi.{name}", hub, finished, remote=True) for name in HUB_UPLOADS),
    ],
}

_saving: set[int] = set()  # The threads within a discarded save.


def install() -> None:
    for name in SAVES:
        imports.after(name, _guard_module)
    # The trace lags behind the script, and a save must be judged at once.
    imports.after("torch.cuda", lambda cuda: cuda._lazy_call(lambda: journal.note("device")))


def _guard_module(module: ModuleType) -> None:
    for save in SAVES[module.__name__]:
        owner_name, _, name = save.function.rpartition(".")
        owner = getattr(module, owner_name, None) if owner_name else module
        if not hasattr(owner, name):  # Releases differ in what they have.
            continue
        setattr(owner, name, _guarded(getattr(owner, name), save))
        # huggingface_hub's functions are methods bound to one object.
        if (bound_to := getattr(getattr(module, name, None), "__self__", None)) is not None:
            setattr(module, name, getattr(bound_to, name))


def _guarded(function: Callable[..., Any], save: Save) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        import inspect

        arguments = dict(zip(inspect.signature(function).parameters, args), **kwargs)  # noqa: B905
        destination = None if get_ident() in _saving else save.destination(arguments)
        begins = destination is not None and _tell_guard(f"begin/{destination}") == errno.ECANCELED
        if begins:
            _saving.add(get_ident())
        try:
            if save.instead is not None and (save.remote or get_ident() in _saving):
                return save.instead(arguments)
            return function(*args, **kwargs)
        finally:
            if begins:
                _saving.remove(get_ident())
                _tell_guard("end")

    return guarded


def _tell_guard(message: str) -> int | None:
    """The guard sees every call that opens a file, and answers with its error number."""
    try:
        os.close(os.open(f"/proc/fastmon-guard/{message}", os.O_WRONLY))
    except OSError as answer:
        return answer.errno
    return None

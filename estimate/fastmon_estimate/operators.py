"""Sees each of PyTorch's operators just before its kernel.

A TorchDispatchMode would do, but autograd and many operators allocate otherwise under one, torch.compile
gives up, and other threads escape it. Kernels under the dispatch key BackendSelect change none of that.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import imports, journal, optimizers, output_bytes, propagation, reads, values
from .calls import Call, Operator

_Key = torch._C.DispatchKey
_BELOW = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
_libraries: list[Any] = []  # A library's kernels last as long as it does.


class _Thread(threading.local):
    paused = False
    depth = 0  # Of operators whose kernels are running.


_thread = _Thread()


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    before, _thread.paused = _thread.paused, True
    try:
        yield
    finally:
        _thread.paused = before


def install() -> None:
    try:
        for name in ["aten::copy_", *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")]:
            _watch(name)
        register("aten", "_coalesce", _coalesce)
    except (AttributeError, TypeError, RuntimeError):
        journal.note("doubt", f"values cannot be followed through PyTorch {torch.__version__}")
        return
    torch.Tensor.item = _uncompiled(reads.watch_item(torch.Tensor.item))
    torch.Tensor.data_ptr = _uncompiled(_forgetting(torch.Tensor.data_ptr))
    # Printing a tensor selects and branches by its values.
    torch._tensor_str._str = _paused()(torch._tensor_str._str)
    imports.after("yaml", reads.teach_yaml)


def _forgetting(data_ptr: Callable[[Any], int]) -> Callable[[Any], int]:
    """Whoever takes a tensor's address, as Triton does, may write to it unseen."""

    @functools.wraps(data_ptr)
    def forget_and_give(tensor: Any) -> int:
        address = data_ptr(tensor)
        if address and type(tensor) is torch.Tensor and tensor.is_cuda:
            values.forget(tensor)
        return address

    return forget_and_give


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile takes up every Python frame under a compiled function. `disable` is slow to load."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return torch._disable_dynamo(function)  # type: ignore[no-any-return]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def register(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    """The kernel gets the dispatch keys first, and passes the call on with `below` them."""
    if not _libraries or _libraries[-1].ns != namespace:
        _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(name, _uncompiled(kernel), "BackendSelect", with_keyset=True)


def below(keys: Any) -> Any:
    return keys & _BELOW


def _watch(qualified: str) -> None:
    namespace, _, name = qualified.partition("::")
    if namespace != "aten" or torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "BackendSelect"):
        return
    packet, _, variant = name.partition(".")
    overload = getattr(getattr(torch.ops.aten, packet), variant or "default")
    if overload.is_view or packet in ("resize_", "set_", "record_stream"):  # They leave contents as they are.
        return
    operator = Operator(overload)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if _thread.paused or not keys.has(_Key.CUDA):
                return operator.run(below(keys), args, kwargs)
            _thread.depth += 1
            try:
                result = operator.run(below(keys), args, kwargs)
            except NotImplementedError:
                raise
            except RuntimeError as error:  # It counts only if the script catches it.
                cause = str(error).partition("\n")[0][:160]
                journal.note(
                    "doubt",
                    f"the script went on after {packet} failed ({journal.place() or 'backward'}: {cause})",
                )
                raise
            finally:
                _thread.depth -= 1
            if below(keys).highestPriorityTypeId() != _Key.CUDA:  # Sparse and nested tensors have no storage.
                return result
            _thread.paused = True
            try:
                return _observe(Call(operator, args, kwargs, result))
            finally:
                _thread.paused = False

    register(namespace, name, kernel)


def _coalesce(keys: Any, tensor: Any) -> Any:
    if not tensor.is_cuda:
        return torch.ops.aten._coalesce.default.redispatch(below(keys), tensor)
    journal.note("worst-case", journal.place())
    return tensor.clone()._coalesced_(True)  # No index of the sparse tensor repeats.


def _observe(call: Call) -> Any:
    if torch.is_grad_enabled():
        optimizers.note_use(call.inputs)
    if reads.is_read(call):
        return reads.answer(call)
    propagation.follow(call)
    if _thread.depth == 0:  # Which operators a kernel calls depends on its sizes.
        output_bytes.add(call)
    return call.result

"""The contents of those device tensors that can be known although no kernel runs, kept on the host.

They are kept by storage, so views share them. A small storage's contents are in the null GPU's memory too,
where collectives read and change them.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

# What a tensor's contents derive from. An operator's result has the union of its operands' origins.
FIXED = 0  # Shapes and constants alone.
DATA = 1  # Copies from the host: true for this batch, and perhaps for no other.
SPREAD = 2  # Indices from spreads.py, in place of a choice by score.
FINITE = 4  # The assumption that no computed number is infinite or NaN.
UNKNOWN = 8
STAND_IN = 16  # A mask that was taken as all true, so the contents are the most that they can be.
LOOSE = 32  # With STAND_IN: the contents are merely possible, and no worst case.
ASSUMED = SPREAD | STAND_IN

_SMALL_BYTES = 4096  # fresh_tensors.c zeroes a new storage of this size.

_null_gpu = ctypes.CDLL(None)
_null_gpu.nullgpu_read.argtypes = _null_gpu.nullgpu_write.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_size_t]

storage_key = torch._C._storage_address


class _Contents:
    __slots__ = ("bytes", "origin", "pattern", "size", "storage", "unwritten")

    def __init__(self, storage: Any) -> None:
        self.storage = StorageWeakRef(storage)  # It also keeps the key from being reused.
        self.size = self.unwritten = storage.nbytes()
        self.origin = FIXED
        self.pattern = (
            b"\0"  # Repeats through the storage while `bytes` is None, so constants take no memory.
        )
        self.bytes: bytearray | None = None

    def whole(self) -> bytearray:
        if self.bytes is None:
            self.bytes = bytearray(self.pattern) * (self.size // len(self.pattern))
        return self.bytes


_kept: dict[int, _Contents] = {}
_bytes_until_sweep = 0


def _contents_of(tensor: Any) -> _Contents:
    global _bytes_until_sweep
    storage, key = tensor.untyped_storage(), storage_key(tensor)
    contents = _kept.get(key)
    if contents is None or contents.size != storage.nbytes():
        contents = _kept[key] = _Contents(storage)
        _bytes_until_sweep -= max(contents.size, 1 << 16)
    if _bytes_until_sweep < 0:
        _bytes_until_sweep = 1 << 27
        for freed in [key for key, one in list(_kept.items()) if one.storage.expired()]:
            _kept.pop(freed, None)
    return contents


def _storage_bytes(tensor: Any) -> int:
    return int(tensor.untyped_storage().nbytes())


def _is_small_integer(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and _storage_bytes(tensor) <= _SMALL_BYTES


def _address(buffer: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _download(tensor: Any) -> bytearray:
    buffer = bytearray(_storage_bytes(tensor))
    _null_gpu.nullgpu_read(_address(buffer), tensor.untyped_storage().data_ptr(), len(buffer))
    return buffer


def _upload(tensor: Any, contents: _Contents) -> None:
    if contents.size <= _SMALL_BYTES:
        _null_gpu.nullgpu_write(
            tensor.untyped_storage().data_ptr(), _address(contents.whole()), contents.size
        )


def origin_of(tensor: Any) -> int:
    if not tensor.is_cuda:
        return DATA if tensor.dim() else FIXED
    if tensor.numel() == 0:
        return FIXED
    contents = _kept.get(storage_key(tensor))
    if contents is not None:
        intact = contents.unwritten <= 0 and contents.size == _storage_bytes(tensor)
        return contents.origin if intact else UNKNOWN
    if not _is_small_integer(tensor) or not any(_download(tensor)):
        return UNKNOWN
    contents = _contents_of(tensor)  # No operator wrote it, so a collective did.
    contents.origin, contents.unwritten = DATA, 0
    return DATA


def on_host(tensor: Any) -> Any:
    """A view of the kept contents, with the tensor's layout. Call `written` after changing it."""
    if not tensor.is_cuda:
        return tensor
    if tensor.numel() == 0:
        return torch.empty_like(tensor, device="cpu")
    contents = _contents_of(tensor)
    buffer = contents.whole()
    if contents.size <= _SMALL_BYTES:
        buffer[:] = _download(tensor)
    flat = torch.frombuffer(buffer, dtype=tensor.dtype, count=contents.size // tensor.element_size())
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def written(tensor: Any, origin: int, is_all: bool = False) -> None:
    if tensor.numel() == 0:
        return
    contents = _contents_of(tensor)
    size = contents.size if is_all else tensor.numel() * tensor.element_size()
    contents.origin = origin if size >= contents.size else contents.origin | origin
    contents.unwritten -= size
    _upload(tensor, contents)


def store(tensor: Any, value: Any, origin: int) -> None:
    """Of an operator's new result, whose storage may be larger than it."""
    on_host(tensor).copy_(value)
    written(tensor, origin, is_all=True)


def constant_in(tensor: Any) -> Any:
    """The one value that fills a known tensor, in as many dimensions. None if there may be several."""
    if not tensor.is_cuda:
        return None if tensor.dim() else tensor
    contents = _kept.get(storage_key(tensor))
    if contents is None or contents.bytes is not None or len(contents.pattern) != tensor.element_size():
        return None
    return torch.frombuffer(bytearray(contents.pattern), dtype=tensor.dtype).view([1] * tensor.dim())


def is_whole(tensor: Any) -> bool:
    return bool(tensor.numel() * tensor.element_size() == _storage_bytes(tensor) > 0)


def fill(tensor: Any, value: Any, origin: int) -> None:
    """Of a tensor that `is_whole`, in any size."""
    contents, pattern = _contents_of(tensor), bytearray(tensor.element_size())
    torch.frombuffer(pattern, dtype=tensor.dtype).fill_(value)
    contents.pattern, contents.bytes = bytes(pattern), None
    written(tensor, origin)


def forget(tensor: Any) -> None:
    """A kernel has written it. What the null GPU's memory still holds must not pass for a collective's."""
    if storage_key(tensor) in _kept or _is_small_integer(tensor):
        contents = _contents_of(tensor)
        contents.origin, contents.bytes = UNKNOWN, None

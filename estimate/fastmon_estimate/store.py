"""The rendezvous: a key-value store that opens no socket or file of the real job, and never waits."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from typing import Any

from torch._C._distributed_c10d import Store

from . import mail

_NCCL_ID_BYTES = 128
_stores: list[LoneStore] = []  # C++ keeps only its own half of each alive.


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _without_numbers(key: str) -> str:
    return re.sub(r"\d+", "", key)


class LoneStore(Store):  # type: ignore[misc]
    def __init__(self, world_size: int | None) -> None:
        super().__init__()
        self._world_size = world_size if world_size and world_size > 0 else int(os.getenv("WORLD_SIZE", "1"))
        self._values: dict[str, bytes] = {}
        _stores.append(self)
        # NCCL's monitor would poll the store from its thread, even while Python shuts down.
        for watch in ("ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "PROPAGATE_ERROR"):
            os.environ[f"TORCH_NCCL_{watch}"] = "0"

    def _find(self, key: str) -> bytes | None:
        value = self._values.get(key, mail.read(("store", key)))
        if value is not None or "cuda/" in key:
            return value
        # A peer is taken to have set `address/3` as this rank has set `address/0`.
        alike = (own for name, own in self._values.items() if _without_numbers(name) == _without_numbers(key))
        return next(alike, None)

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = _as_bytes(value)
        mail.write(("store", key), self._values[key])

    def get(self, key: str) -> bytes:
        value = self._find(key)
        # What is left is NCCL's id, from a rank that is not run. Any will do if all ranks make up the same.
        return hashlib.shake_128(key.encode()).digest(_NCCL_ID_BYTES) if value is None else value

    def add(self, key: str, amount: int) -> int:
        """Every peer adds as much, so a barrier that counts them is passed."""
        total = int(self._values.get(key, b"0")) + amount * self._world_size
        self._values[key] = str(total).encode()
        return total

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        if self._values.get(key, b"") == _as_bytes(expected):
            self.set(key, desired)
        return self._values.get(key, _as_bytes(expected))

    def check(self, keys: list[str]) -> bool:
        return all(self._find(key) is not None for key in keys)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        pass

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)

    def clone(self) -> LoneStore:
        return self


class TCPStore(LoneStore):
    def __init__(self, host_name: str, port: int, world_size: int | None = None, *_: Any, **__: Any) -> None:
        super().__init__(world_size)
        self.host, self.port = host_name, port


class FileStore(LoneStore):
    def __init__(self, file_name: str, world_size: int = -1) -> None:
        super().__init__(world_size)
        self.path = file_name


def install(c10d: Any) -> None:
    for module in ("torch.distributed", "torch.distributed.rendezvous"):
        vars(sys.modules[module]).update(TCPStore=TCPStore, FileStore=FileStore)
    c10d._store_based_barrier = lambda *_, **__: None

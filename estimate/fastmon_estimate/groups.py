"""Process groups without peers. The null GPU simulates NCCL's; those on the host are simulated here."""

from __future__ import annotations

import functools
import pickle
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch._C._distributed_c10d import FakeProcessGroup, Logger, ProcessGroup, ReduceOp

from . import imports, journal, mail

_MOST_KEPT_ELEMENTS = 256


def _c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def replace(name: str, value: object) -> None:
    """In torch.distributed too, which a start-up file of the user's may have imported already."""
    for module in (_c10d(), sys.modules["torch.distributed"]):
        setattr(module, name, value)


def members(group: Any) -> tuple[int, ...]:
    return tuple(_c10d().get_process_group_ranks(group or _c10d()._get_default_group()))


def install(c10d: Any) -> None:
    if hasattr(c10d, "ProcessGroupGloo"):
        _replace_gloo(c10d)
        replace("init_process_group", _carry_device_tensors(c10d.init_process_group))
    # ncclCommSplit learns its size from the peers, while a new communicator is told it.
    c10d._get_split_source = lambda _: None
    replace("split_group", _split_group)
    imports.before_call(c10d, "_update_default_pg", _note_joining)
    imports.before_call(ProcessGroup, "allreduce", _sum_on_host)
    imports.before_call(ProcessGroup, "broadcast", _broadcast_on_host)
    imports.before_call(ProcessGroup, "send", _send)
    imports.before_call(ProcessGroup, "recv", _receive)


def _replace_gloo(c10d: Any) -> None:
    """Gloo connects to its peers as it is made. PyTorch's fake backend gathers copies and moves no more."""
    gloo = c10d.ProcessGroupGloo

    class StandIn(type):
        def __call__(cls, _store: object, rank: int, size: int, *_: Any, **__: Any) -> Any:
            return getattr(FakeProcessGroup, "_create_internal", FakeProcessGroup)(rank, size)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (FakeProcessGroup, gloo))

        def __getattr__(cls, name: str) -> Any:
            return getattr(gloo, name)

    replace("ProcessGroupGloo", StandIn("ProcessGroupGloo", (), {}))
    FakeProcessGroup.options = property(lambda _: SimpleNamespace())
    FakeProcessGroup._set_sequence_number_for_group = lambda _: None
    FakeProcessGroup._set_default_timeout = lambda *_: None
    ProcessGroup.monitored_barrier = lambda *_, **__: None
    Logger.set_construction_data_and_log = lambda *_, **__: None  # DDP's takes the stand-in for gloo's class.


def _carry_device_tensors(initialize: Any) -> Any:
    """DDP needs results that the stand-in for gloo does not give, so NCCL serves such a job's GPUs."""

    @functools.wraps(initialize)
    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        return initialize("cpu:gloo,cuda:nccl" if backend == "gloo" else backend, *args, **kwargs)

    return init_process_group


def _split_group(
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: Any = None,
    **_: Any,
) -> Any:
    c10d = _c10d()
    parent, own = members(parent_pg), None
    settings = {"timeout": timeout, "pg_options": pg_options, "group_desc": group_desc}
    for part in split_ranks:
        ranks = [parent[index] for index in part]
        group = c10d.new_group(ranks, backend=c10d.get_backend(parent_pg), **settings)
        own = group if c10d.get_rank() in ranks else own
    return own


def _note_joining(group: Any) -> None:
    if group is not None:
        journal.note("joined" if mail.command_starts_ranks(group.rank()) else "spawned", group.size())


def _on_host(tensors: Any) -> list[Any]:
    """The values that steer a script are small, and ranks often share them through gloo."""
    tensors = [tensors] if torch.is_tensor(tensors) else tensors
    return [t.detach() for t in tensors if t.device.type == "cpu" and t.numel() <= _MOST_KEPT_ELEMENTS]


def _sum_on_host(group: Any, tensors: Any, options: Any = ReduceOp.SUM, *_: Any, **__: Any) -> None:
    if getattr(options, "reduceOp", options) == ReduceOp.SUM:
        for tensor in _on_host(tensors):
            tensor.copy_(tensor * group.size())


def _pass_on_host(group: Any, tensors: Any, sender: int, receiver: int | None) -> None:
    for tensor in _on_host(tensors):
        message = mail.Message(sender, members(group), receiver, tuple(tensor.shape), tensor.dtype)
        if sender == group.rank():
            message.post(pickle.dumps(tensor.tolist()))
        elif (data := message.latest()) is not None:
            tensor.copy_(torch.tensor(pickle.loads(data), dtype=tensor.dtype, device="cpu"))
        elif receiver is not None:
            tensor.zero_()


def _broadcast_on_host(group: Any, tensors: Any, options: Any = 0, *_: Any, **__: Any) -> None:
    _pass_on_host(group, tensors, getattr(options, "rootRank", options), None)


def _note_peer(word: str, group: Any, peer: int) -> None:
    """Tells the command which rank of the job a send or a receive names."""
    ranks = members(group)
    if mail.command_starts_ranks(ranks[group.rank()]):
        journal.note(word, f"{ranks[peer]} {len(ranks)} {group.rank()} {peer}")


def _send(group: Any, tensors: Any, peer: int, *_: Any) -> None:
    _note_peer("sends", group, peer)
    _pass_on_host(group, tensors, group.rank(), peer)


def _receive(group: Any, tensors: Any, peer: int, *_: Any) -> None:
    _note_peer("receives", group, peer)
    _pass_on_host(group, tensors, peer, group.rank())

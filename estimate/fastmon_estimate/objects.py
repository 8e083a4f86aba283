"""torch.distributed's object collectives, whose own versions compute their sizes with kernels.

A gather gives copies of this rank's object. What only one rank knows, such as the shapes of a pipeline's
activations, comes from running that rank.
"""

from __future__ import annotations

import pickle
import sys
from typing import Any

from . import groups, mail

_c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
_sent_from: dict[object, bytes] = {}  # This rank's latest message, by its kind and the place in the script.


def _global_rank(group: Any, rank: int | None, group_rank: int | None) -> int:
    return groups.members(group)[group_rank] if group_rank is not None else rank or 0


def _caller() -> tuple[str, int]:
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno


def _unpack(data: bytes | None, sender: int) -> Any:
    if data is None:
        raise RuntimeError(f"fastmon estimate cannot supply the objects that rank {sender} would send here")
    return pickle.loads(data)


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None, **_: Any) -> None:
    if not _c10d._rank_not_in_group(group):
        data = pickle.dumps(obj)
        for index in range(_c10d.get_world_size(group)):
            object_list[index] = pickle.loads(data)


def gather_object(
    obj: Any,
    object_gather_list: Any = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
    **_: Any,
) -> None:
    if not _c10d._rank_not_in_group(group) and _global_rank(group, dst, group_dst) == _c10d.get_rank():
        all_gather_object(object_gather_list, obj, group)


def _from_root(objects: Any, root: int, group: Any, place: object) -> Any:
    message = mail.Message(root, groups.members(group))
    if root == _c10d.get_rank():
        _sent_from[place] = pickle.dumps(objects)
        message.post(_sent_from[place])
        return objects
    if mail.command_starts_ranks(_c10d.get_rank()) and not mail.was_started(root) and place in _sent_from:
        return pickle.loads(_sent_from[place])  # The ranks take turns, and need not all be run for that.
    return _unpack(message.wait(_c10d.get_rank()), root)


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
    **_: Any,
) -> None:
    if not _c10d._rank_not_in_group(group):
        object_list[:] = _from_root(list(object_list), _global_rank(group, src, group_src), group, _caller())


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Any = None,
    src: int | None = None,
    group: Any = None,
    group_src: int | None = None,
    **_: Any,
) -> None:
    if not _c10d._rank_not_in_group(group):
        objects = _from_root(scatter_object_input_list, _global_rank(group, src, group_src), group, _caller())
        scatter_object_output_list[0] = objects[_c10d.get_rank(group)]


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Any = None,
    device: Any = None,
    group_dst: int | None = None,
    *_: Any,
    **__: Any,
) -> None:
    if not _c10d._rank_not_in_group(group):
        _sent_from["send"] = pickle.dumps(list(object_list))
        receiver = _global_rank(group, dst, group_dst)
        mail.Message(_c10d.get_rank(), groups.members(group), receiver).post(_sent_from["send"])


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
    *_: Any,
    **__: Any,
) -> int:
    if _c10d._rank_not_in_group(group):
        return -1
    sender, rank = _global_rank(group, src, group_src), _c10d.get_rank()
    data = mail.Message(sender, groups.members(group), rank).wait(rank) if sender != rank else None
    # In a ring of more ranks than are run, the last is taken to send what this one did.
    object_list[:] = _unpack(data or _sent_from.get("send"), sender)
    return sender


def install() -> None:
    gathers = (all_gather_object, gather_object)
    for function in (
        *gathers,
        broadcast_object_list,
        scatter_object_list,
        send_object_list,
        recv_object_list,
    ):
        groups.replace(function.__name__, function)

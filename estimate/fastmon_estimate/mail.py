"""Messages between ranks that run at different times, kept as files."""

from __future__ import annotations

import collections
import hashlib
import os
import time

from . import journal

_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 60


def _path(name: object) -> str:
    return f"{journal.FOLDER}/mail/{hashlib.sha256(repr(name).encode()).hexdigest()}"


def write(name: object, data: bytes) -> None:
    draft = f"{_path(name)}.{os.getpid()}"
    with open(draft, "wb") as file:
        file.write(data)
    os.replace(draft, _path(name))


def read(name: object) -> bytes | None:
    try:
        with open(_path(name), "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def was_started(rank: int) -> bool:
    return os.path.exists(f"{journal.FOLDER}/mail/started-{rank}")


def _is_over(rank: int) -> bool:
    """The command has stopped that rank, or will not start it."""
    return os.path.exists(f"{journal.FOLDER}/mail/over-{rank}")


def command_starts_ranks(rank: int) -> bool:
    """Otherwise the script has started its own, as with torch.multiprocessing.spawn."""
    chosen = os.environ.get("FASTMON_ESTIMATE_RANK")
    return "FASTMON_ESTIMATE_WORLD_SIZE" in os.environ and str(rank) == chosen


_counts: collections.Counter[object] = collections.Counter()


class Message:
    """The next of those that one rank sends on a channel."""

    def __init__(self, sender: int, *channel: object) -> None:
        self.sender = sender
        self.channel = (sender, *channel)
        self.number = _counts[self.channel]
        _counts[self.channel] += 1

    def post(self, data: bytes) -> None:
        write((self.channel, self.number), data)

    def latest(self) -> bytes | None:
        """A rank that outlasts its sender gets the last message again."""
        found = (read((self.channel, number)) for number in range(self.number, -1, -1))
        return next((data for data in found if data is not None), None)

    def wait(self, receiver: int) -> bytes | None:
        """Has the command run the sender, if it has not yet."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        if command_starts_ranks(receiver):
            journal.note("needs", self.sender)
            deadline = float("inf")
        while not os.path.exists(_path((self.channel, self.number))):
            if _is_over(self.sender) or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        return self.latest()

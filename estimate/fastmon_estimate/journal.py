"""What the job tells the command: lines of `PID WORD TEXT`, which analyzer/estimate/journal.cpp reads."""

from __future__ import annotations

import os

# Shared by all the ranks that are run for one estimate.
FOLDER = os.environ["FASTMON_ESTIMATE_DIR"]

_PATH = os.environ["FASTMON_ESTIMATE_JOURNAL"]
_written: set[str] = set()


def note(word: str, text: object = "") -> None:
    line = f"{os.getpid()} {word} {text}\n"
    if line not in _written:
        _written.add(line)
        with open(_PATH, "a") as journal:
            journal.write(line)


def has(word: str) -> bool:
    """Whether this process has noted the bare word."""
    return f"{os.getpid()} {word} \n" in _written

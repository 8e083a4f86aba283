"""What the job tells the command: lines of `PID WORD TEXT`, which estimate/command/journal.cpp reads."""

from __future__ import annotations

import os
import sys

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


def place() -> str:
    """The innermost line that is running outside PyTorch and this package."""
    frame = sys._getframe()
    while frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", __package__):
        if frame.f_back is None:
            return ""  # Autograd's own thread.
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}".replace("\n", " ")

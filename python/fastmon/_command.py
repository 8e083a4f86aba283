"""Runs the `fastmon` command, which does all the reckoning."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from importlib import metadata
from typing import Any


class ReportError(RuntimeError):
    """No report could be made. The message names the cause."""


def _executable() -> str:
    """The command that was installed with this module, since its environment may not be on PATH."""
    for distribution in metadata.distributions(name="fastmon"):
        for file in distribution.files or []:
            if file.match("bin/fastmon") and os.path.isfile(file.locate()):
                return str(file.locate())
    found = shutil.which("fastmon")
    if found is None:
        raise ReportError("the fastmon command is not installed, and not on PATH")
    return found


def report(*paths: str | os.PathLike[str], **options: str | float) -> dict[str, Any]:
    """What `fastmon report PATH... --json` prints; without a path, of the newest run.

    Options are the command's, as in `peak_tflops=312` or `attention="full"`.
    """
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = subprocess.run(
        [_executable(), "report", "--json", "--alone", *flags, "--", *paths],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode != 0:
        raise ReportError(done.stderr.strip() or f"fastmon ended with status {done.returncode}")
    result: dict[str, Any] = json.loads(done.stdout)
    return result

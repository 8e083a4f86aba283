"""Runs a command with a time limit, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

stopping = threading.Event()  # Once set, it ends every command that runs or starts.


class JobFailed(RuntimeError):
    def __init__(self, reason, log):
        super().__init__(f"{reason}:\n{end_of(log)}")
        self.reason, self.log = reason, log


def end_of(log, lines=30):
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8000))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])


def family_of(leader):
    """The leader's session and its descendants: torchrun gives each worker a session of its own."""
    links = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            _state, parent, _group, session = stat.read_text().rpartition(")")[2].split()[:4]
            links[int(stat.parent.name)] = {int(parent), int(session)}
    family = {leader}
    while joined := {pid for pid, linked in links.items() if linked & family} - family:
        family |= joined
    return family


def abort(process):
    """On SIGABRT, Python's fault handler prints where each thread stood."""
    family = family_of(process.pid)
    for number, patience_s in (signal.SIGABRT, 1), (signal.SIGKILL, 0):
        for pid in family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        time.sleep(patience_s)
    # A process that is stuck in the driver outlives SIGKILL.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)


def run_logged(command, log, variables, seconds, exit_code=0):
    """Runs it in the log's folder. Raises JobFailed if it ends in another way, or not in time."""
    log.parent.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"} | variables
    deadline = time.monotonic() + seconds
    with log.open("w") as file:
        files = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, env=environment, cwd=log.parent, start_new_session=True, **files)
    try:
        while process.poll() is None and time.monotonic() < deadline and not stopping.wait(0.05):
            pass
    finally:
        if unfinished := process.poll() is None:
            abort(process)
    if unfinished:
        raise JobFailed(f"the job had not ended after {seconds:.0f} s", log)
    if process.returncode != exit_code:
        raise JobFailed(f"the job ended with {process.returncode}", log)

"""Runs programs under the shim and reads the traces that they leave."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from support.paths import FASTMON, ROOT, SANITIZER, SHIM

PROGRAMS = ROOT / "build/tests/shim"
SCENARIO = PROGRAMS / "scenario"
LAUNCHER_VARIABLE = re.compile(
    r"FASTMON_(?!PYTHON)|SLURM_|OMPI_|PMIX?_|MASTER_|TORCHELASTIC_|.*RANK$|.*WORLD_SIZE$"
)
LOG_LINE = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}\] \[fastmon\] \[(\w+)\] \[rank (\d+)\] (.*)")


def environment(shim=True, also_preload="", **variables):
    inherited = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLE.match(name)}
    libraries = ":".join(map(str, filter(None, [SANITIZER, SHIM, also_preload] if shim else [also_preload])))
    preload = {"LD_PRELOAD": libraries} if libraries else {}
    return inherited | preload | {name: str(value) for name, value in variables.items()}


class Trace:
    def __init__(self, path, records=None):
        self.path = path
        self.records = records or [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        self.header = self.records[0] if self.records else {}

    def all(self, kind):
        return [record for record in self.records if record["e"] == kind]

    def launches(self, name):
        ids = {kernel["k"] for kernel in self.all("kernel") if name in kernel["name"]}
        return [launch for launch in self.all("launch") if launch.get("k") in ids]

    def notices(self):
        return [notice["code"] for notice in self.all("notice")]


def traces_in(folder):
    return [Trace(path) for path in sorted(folder.rglob("*.jsonl"))]


def live_traces_in(folder):
    """None yet, where the read met the writer as it replaced a last line."""
    try:
        return traces_in(folder)
    except json.JSONDecodeError:
        return []


@dataclass
class Run:
    folder: Path
    code: int
    output: str
    errors: str

    @property
    def traces(self):
        return traces_in(self.folder)

    @property
    def trace(self):
        (only,) = self.traces
        return only

    @property
    def report(self):
        command = [FASTMON, "report", "--json"]
        return json.loads(subprocess.run(command, cwd=self.folder, capture_output=True, check=True).stdout)

    def logged(self, level):
        """The rank and text of the shim's lines."""
        lines = filter(None, map(LOG_LINE.fullmatch, self.errors.splitlines()))
        return [(int(line[2]), line[3]) for line in lines if line[1] == level]

    @property
    def warnings(self):
        return [text for _, text in self.logged("warning")]


def start(folder, command, shim=True, process_group=None, **variables):
    folder.mkdir(exist_ok=True)
    options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    options |= {} if process_group is None else {"process_group": process_group}  # From Python 3.11 on.
    words = [str(word) for word in command]
    return subprocess.Popen(words, cwd=folder, env=environment(shim, **variables), text=True, **options)


@contextlib.contextmanager
def stopped(process):
    """Holds it still between two writes."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def open_files(process):
    targets = []
    for entry in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(entry))
    return targets


def finish(folder, process):
    try:
        output, errors = process.communicate("", timeout=300)
    finally:
        process.kill()
    return Run(folder, process.returncode, output, errors)


def run(folder, command, shim=True, **variables):
    return finish(folder, start(folder, command, shim, **variables))


def assert_same(watched, plain):
    assert (watched.code, watched.output) == (plain.code, plain.output), (watched, plain)
    assert [
        line for line in watched.errors.splitlines() if not LOG_LINE.fullmatch(line)
    ] == plain.errors.splitlines()


def run_both_ways(folder, command, pauses=(), code=0, **variables):
    """Runs a command under the shim, and checks that it went just as it does without.

    Each of `pauses` is called when the job under the shim next says "waiting".
    """
    plain = run(folder, command, shim=False, **variables)
    assert plain.code == code, plain.output + plain.errors
    process, said = start(folder, command, **variables), b""
    try:
        for count, pause in enumerate(pauses, 1):
            while said.count(b"waiting\n") < count:
                more = os.read(process.stdout.fileno(), 4096)
                assert more, process.stderr.read()
                said += more
            pause()
            print(file=process.stdin, flush=True)
        watched = finish(folder, process)
    finally:
        process.kill()
    watched.output = said.decode() + watched.output
    assert_same(watched, plain)
    return watched


def run_unharmed(folder, *scenario, **options):
    return run_both_ways(folder, [SCENARIO, *scenario], **options)


def once_recorded(folder, kind, count=1, then=lambda: None):
    """A pause that lasts until the trace holds so many records of a kind."""

    def pause():
        wait_until(lambda: any(len(trace.all(kind)) >= count for trace in live_traces_in(folder)))
        then()

    return pause


def wait_until(condition, period_s=0.02):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(period_s)

"""Checks fastmon on this machine's GPUs, with no network. Prints a row for each case; leaves one archive.

It exits with 0 if every chosen case passed, 1 if one failed, and 3 if none failed but some were skipped.
"""

import argparse
import collections
import fnmatch
import importlib.util
import os
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["FASTMON_PYTHON"] = sys.executable

from end_to_end.processes import JobFailed, end_of, stopping
from hardware import archive, results, schedule
from hardware.checks import FAILED, SKIPPED, Outcome
from hardware.machine import find_machine
from hardware.plan import all_checks
from support.paths import FASTMON, SHIM

SHORTEST_CASE_S = 10
NO_TIME = Outcome(SKIPPED, "no time left")
TRACES = Path("fastmon-traces")


def refuse(message):
    print(f"check-gpu: {message}", file=sys.stderr)
    sys.exit(2)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="check-gpu", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="CASE", help="run only these; * matches any text")
    add("--list", action="store_true", help="print the cases in their order")
    add("--output", type=Path, help="the folder for traces and logs; a check that it holds is resumed")
    add("--archive", type=Path, help="the archive's path (default: in that folder)")
    add(
        "--resume", nargs="?", const="", metavar="PATH", help="go on from an archive or folder, or the newest"
    )
    add("--seconds", type=int, default=540, help="the time limit (default: %(default)s)")
    add("--jobs", type=int, help="the most processes side by side (default: half the cores)")
    add("--rounds", type=int, default=20, help="of each benchmark (default: %(default)s)")
    args = parser.parse_intermixed_args()
    for name, least in ("seconds", 1), ("jobs", 1), ("rounds", 2):
        if vars(args)[name] is not None and vars(args)[name] < least:
            parser.error(f"--{name} must be at least {least}")
    if args.archive and args.archive.is_dir():
        parser.error(f"--archive takes a file's path, such as {args.archive}/check-gpu{archive.SUFFIX}")
    return args


def choose(checks, patterns):
    for pattern in patterns:
        if not fnmatch.filter([check.name for check in checks], pattern):
            refuse(f"no case matches {pattern}. --list names them.")
    return [check for check in checks if any(fnmatch.fnmatch(check.name, each) for each in patterns or "*")]


def make_trace_folder():
    """As the shim makes it, since later jobs take a folder that exists for the user's own choice."""
    if not TRACES.exists():
        TRACES.mkdir(mode=0o700)
        (TRACES / ".gitignore").write_text("# fastmon made this folder.\n*\n")


def prepare_output(args):
    output, earlier = args.output, Path(args.resume) if args.resume else None
    if args.resume == "":
        earlier = output or max(TRACES.glob("check-gpu-*/"), default=TRACES)
    if earlier and not earlier.is_file():
        if not (earlier / results.NAME).exists() or (output and output.resolve() != earlier.resolve()):
            refuse(f"{earlier} holds no check that can be resumed{f' in {output}' if output else ''}.")
        return earlier.resolve()
    if not output:
        make_trace_folder()
    output = (output or TRACES / time.strftime("check-gpu-%Y%m%d-%H%M%S")).resolve()
    output.mkdir(parents=True, exist_ok=True)
    if earlier and not (output / results.NAME).exists():
        archive.unpack(earlier, output)
        if not (output / results.NAME).exists():
            refuse(f"{earlier} is no archive of a check.")
    return output


def require_binaries():
    for binary in FASTMON, SHIM:
        if not binary.exists():
            sys.exit(f"check-gpu: {binary} is missing. Build it with scripts/build.")
    started = subprocess.run([FASTMON, "--version"], capture_output=True, text=True)
    if started.returncode:
        remedy = "Carry a folder from scripts/check-gpu --pack."
        sys.exit(f"{started.stderr}check-gpu: fastmon cannot run here. {remedy}")


def cache_bytecode(folder):
    """Where PyTorch was installed without its bytecode, every job would spend ten seconds compiling it."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        os.environ["PYTHONPYCACHEPREFIX"] = folder
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def attempt(check, folder, machine):
    log = folder / "job.log"
    try:
        outcome = check.run(folder, machine, check.seconds)
    except JobFailed as error:
        outcome, log = NO_TIME if stopping.is_set() else Outcome(FAILED, error.reason), error.log
    except Exception as error:  # A report that lacks a figure must not cost the other cases.
        detail = f"{type(error).__name__}: {error}".splitlines()[0]
        outcome = Outcome(FAILED, detail, "".join(traceback.format_tb(error.__traceback__, -1)))
    if outcome.result == FAILED and log.exists():
        ending = [line[:300] for line in end_of(log).splitlines()]
        outcome.more = "\n".join([*outcome.more.splitlines(), f"The end of {log}:", *ending])
    return outcome


def print_row(name, outcome, remark=""):
    print(f"{name:<24}{outcome.result:<10}{outcome.detail}{remark}", flush=True)
    if outcome.more:
        print(textwrap.indent(outcome.more.rstrip(), "    "), flush=True)


class Session:
    def __init__(self, args, output, machine, deadline):
        self.output, self.machine, self.deadline = output, machine, deadline
        self.results = results.Results(output, machine)
        order = [check.name for check in all_checks(args.rounds)]
        self.archive = archive.Archive(
            (args.archive or output / f"check-gpu{archive.SUFFIX}").resolve(), order
        )
        self.archive.path.parent.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as threads:
            earlier = [name for name in order if self.results.result_of(name)]
            list(threads.map(lambda name: self.keep(name, self.results.outcomes[name]), earlier))

    def keep(self, name, outcome):
        self.archive.add(self.output / name, outcome.result == FAILED)

    def run(self, check):
        """On a thread of its own. Gives the outcome and its seconds."""
        start, folder = time.monotonic(), self.output / check.name
        if stopping.is_set() or self.deadline - start < SHORTEST_CASE_S:
            return NO_TIME, 0
        shutil.rmtree(folder, ignore_errors=True)
        outcome = attempt(check, folder, self.machine)
        self.keep(check.name, outcome)
        return outcome, time.monotonic() - start

    def note(self, name, outcome, seconds=0):
        if outcome.result == SKIPPED and self.results.result_of(name) == FAILED:
            return print_row(name, self.results.outcomes[name], " (earlier)")
        self.results.note(name, outcome, seconds)
        print_row(name, outcome)
        if seconds:
            self.save()

    def save(self):
        return self.archive.write({results.NAME: self.results.save()})

    def run_all(self, checks, room):
        """Cases that failed earlier come last, so that they cannot take the time of new ones again."""
        pending = []
        for check in checks:
            if self.results.passed(check.name):
                print_row(check.name, self.results.outcomes[check.name], " (earlier)")
            elif lack := check.lack_on(self.machine):
                self.note(check.name, Outcome(SKIPPED, lack))
            else:
                pending.append(check)
        pending.sort(key=lambda check: self.results.result_of(check.name) == FAILED)
        for check, (outcome, seconds) in schedule.run_all(pending, room, self.run):
            self.note(check.name, outcome, seconds)


def open_session(args, checks, deadline):
    machine = find_machine({"transformers"}.union(*(check.needs for check in checks)), 180)
    try:
        session = Session(args, prepare_output(args), machine, deadline)
    except (OSError, EOFError, ValueError, KeyError, tarfile.TarError) as error:
        refuse(f"cannot open the check: {error}")
    if changed := session.results.changed:
        refuse(f"{session.output} holds a check that differs in {', '.join(changed)}. Name a new --output.")
    for check in checks:
        if (session.output / check.name).exists() and check.name not in session.results.outcomes:
            refuse(f"{session.output / check.name} is in the way. Name a new --output.")
    # A case has its entry before it has a folder, which marks that folder as this check's.
    for check in checks:
        if check.name not in session.results.outcomes:
            session.results.note(check.name, Outcome(SKIPPED, "not reached"), 0)
    session.save()
    return session


def main(scratch):
    args = parse_arguments()
    deadline = time.monotonic() + args.seconds
    checks = choose(all_checks(args.rounds), args.patterns)
    if args.list:
        return print("\n".join(check.name for check in checks))
    require_binaries()
    cache_bytecode(scratch)
    session = open_session(args, checks, deadline)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in signal.SIGALRM, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stopping.set())
    signal.alarm(max(1, round(deadline - time.monotonic())))
    print(f"{session.machine}\n{'Case':<24}{'Result':<10}Detail", flush=True)
    try:
        session.run_all(checks, schedule.Room.of(session.machine, args.jobs))
    finally:
        left_out = session.save()

    names = collections.defaultdict(list)
    for check in checks:
        names[session.results.result_of(check.name)].append(check.name)
    print(", ".join(f"{len(cases)} {result}" for result, cases in names.items()))
    if FAILED in names:
        print(f"Failed: {' '.join(names[FAILED])}")
    if left_out:
        print(f"For its size, the archive lacks {', '.join(left_out)}")
    print(f"Traces and logs are in {session.output}, and in {session.archive.path}")
    if any(session.results.outcomes[name] == NO_TIME for name in names.get(SKIPPED, [])):
        print(f"To go on, add --resume {session.archive.path}")
    sys.exit(1 if FAILED in names else 3 if SKIPPED in names else 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="check-gpu-") as temporary:
        main(temporary)

"""Drives steady_job.cpp under the shim, and compares reports."""

import contextlib
import json
import re
import subprocess

from support.paths import FASTMON, ROOT
from support.shim_runs import environment

PROGRAMS = ROOT / "build/tests/thinning"


class SteadyJob:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def order(self, what, count):
        """Gives the job's resident memory in KiB afterwards."""
        print(what, count, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline().split()[1])

    def end(self):
        self.process.stdin.close()
        assert self.process.wait(timeout=120) == 0

    @property
    def trace(self):
        (only,) = self.folder.glob("*.jsonl")
        return only


@contextlib.contextmanager
def steady_job(folder, stderr=subprocess.DEVNULL, shim=True, **variables):
    variables = environment(shim, FASTMON_DIR=folder, NULLGPU_INSTANT=1, **variables)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen([PROGRAMS / "steady_job", "train"], env=variables, text=True, **pipes) as process:
        try:
            yield SteadyJob(process, folder)
        finally:
            process.kill()


def gemm_flops(step):
    """Four layers, each with a forward matmul and two gradients."""
    return 4 * 3 * 2 * 256 * 256 * (64 + step * 37 % 1009)


def total_flops(steps):
    return sum(map(gemm_flops, range(steps)))


def flops_in(path):
    """Of the whole trace or log, or None before it holds any work."""
    printed = subprocess.run([FASTMON, "report", path, "--json"], capture_output=True, text=True)
    return (
        None if printed.returncode else json.loads(printed.stdout)["ranks"][0]["whole_trace"]["flops"]["gemm"]
    )


def report_of(*paths):
    printed = subprocess.run([FASTMON, "report", *paths, "--json"], capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    return json.loads(printed.stdout)


def differences(one, other, place=""):
    """Where two reports differ, apart from the files that they were read from."""
    if isinstance(one, dict) and isinstance(other, dict):
        keys = (one.keys() | other.keys()) - {"path"}
        return [
            found
            for key in sorted(keys)
            for found in differences(one.get(key), other.get(key), f"{place}.{key}")
        ]
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        pairs = enumerate(zip(one, other, strict=True))
        return [found for at, pair in pairs for found in differences(*pair, f"{place}[{at}]")]
    return [] if one == other else [f"{place}: {one!r:.200} and {other!r:.200}"]


def thin(full_folder, folder):
    """Passes each full trace's events through the shim's thinner."""
    folder.mkdir(exist_ok=True)
    for trace in full_folder.glob("*.jsonl"):
        thinned = subprocess.run([PROGRAMS / "thin_trace", trace], capture_output=True, check=True).stdout
        # The shim adds these itself, so no event leads to them.
        vitals = re.findall(rb'^{"e":"(?:vitals|beat)".*\n', trace.read_bytes(), re.MULTILINE)
        (folder / trace.name).write_bytes(thinned + b"".join(vitals))
    return folder

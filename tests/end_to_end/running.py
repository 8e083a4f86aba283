"""Runs a case under the shim, and reads the report and the job's own account."""

import functools
import json
import os
import subprocess

from end_to_end.comparisons import basics
from end_to_end.processes import run_logged
from support.paths import A100, FASTMON, JOBS, PYTHON, SHIM

CARDS = {8: A100, 9: "NVIDIA H100 80GB HBM3", 10: "NVIDIA B200"}
# Without the address, torchrun needs a host name that resolves.
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@functools.cache
def is_installed(package):
    script = f"import importlib.util as util, sys; sys.exit(util.find_spec({package!r}) is None)"
    return subprocess.run([PYTHON, "-c", script]).returncode == 0


def before_inherited(name, *values):
    return {name: ":".join(filter(None, [*map(str, values), os.environ.get(name)]))}


def under_shim(folder, *library_folders):
    """By its bare name, as users preload it. That also works from a folder with a space in its path."""
    variables = before_inherited("LD_PRELOAD", SHIM.name) | {"FASTMON_DIR": folder / "traces"}
    return variables | before_inherited("LD_LIBRARY_PATH", SHIM.parent, *library_folders)


def run_job(case, folder, prefix=(), timeout=600, library="transformers"):
    """`prefix` is the null GPU's command, if any. The job's output goes to job.log."""
    script, *arguments = case.command.replace("--library transformers", f"--library {library}").split()
    launcher = [*TORCHRUN, f"--nproc-per-node={case.gpus}"] if case.torchrun else []
    command = [*prefix, PYTHON, *launcher, JOBS / script, *arguments]
    variables = {"WITNESS_DIR": folder, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"TORCHINDUCTOR_CACHE_DIR": folder / ".inductor", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    variables |= {"TRITON_CACHE_DIR": folder.parent / ".triton"}
    variables |= (under_shim(folder) if case.shim else {}) | case.environment
    run_logged(command, folder / "job.log", variables, timeout, case.exit_code)


def read_report(folder):
    command = [FASTMON, "report", folder / "traces", "--json"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if printed.returncode:
        raise RuntimeError(f"fastmon report ended with {printed.returncode}: {printed.stderr}")
    return json.loads(printed.stdout)


def read_facts(case, folder):
    facts = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(case.gpus)]
    facts[0]["output"] = (folder / "job.log").read_text(errors="replace")
    return facts


def compare(case, folder, **more_facts):
    report, facts = read_report(folder), read_facts(case, folder)
    facts[0] |= more_facts
    comparisons = [*([] if case.exit_code else [basics]), *case.comparisons]
    return [row for comparison in comparisons for row in comparison(report, facts)]

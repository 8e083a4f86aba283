"""Runs a case under the shim, and reads the report and the job's own account."""

import functools
import json
import os
import signal
import subprocess

from end_to_end.comparisons import basics
from support.paths import A100, FASTMON, JOBS, PYTHON, SHIM

CARDS = {8: A100, 9: "NVIDIA H100 80GB HBM3", 10: "NVIDIA B200"}


@functools.cache
def is_installed(package):
    script = f"import importlib.util as util, sys; sys.exit(util.find_spec({package!r}) is None)"
    return subprocess.run([PYTHON, "-c", script]).returncode == 0


def run_job(case, folder, prefix=(), timeout=600, library="transformers"):
    """`prefix` is the null GPU's command, if any. The job's output goes to job.log."""
    script, *arguments = case.command.replace("--library transformers", f"--library {library}").split()
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={case.gpus}"]
    command = [*prefix, PYTHON, *(launcher if case.torchrun else []), JOBS / script, *arguments]
    folder.mkdir(parents=True, exist_ok=True)
    preloads = ":".join(filter(None, [str(SHIM), os.environ.get("LD_PRELOAD")]))
    variables = {"LD_PRELOAD": preloads, "FASTMON_DIR": folder / "traces", "WITNESS_DIR": folder}
    variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", **case.environment}
    variables |= {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    variables |= {"TRITON_CACHE_DIR": folder.parent / "triton"}
    with (folder / "job.log").open("w") as log:
        job = subprocess.Popen(
            command, env=os.environ | variables, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
        try:
            job.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            job.wait()
    if job.returncode:
        raise RuntimeError(
            f"the job ended with {job.returncode}:\n{(folder / 'job.log').read_text()[-3000:]}"
        )


def read_report(folder):
    printed = subprocess.run([FASTMON, "report", folder / "traces", "--json"], capture_output=True, text=True)
    if printed.returncode:
        raise RuntimeError(f"fastmon report ended with {printed.returncode}: {printed.stderr}")
    return json.loads(printed.stdout)


def compare(case, folder):
    report = read_report(folder)
    facts = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(case.gpus)]
    facts[0]["output"] = (folder / "job.log").read_text()
    return [row for comparison in (basics, *case.comparisons) for row in comparison(report, facts)]

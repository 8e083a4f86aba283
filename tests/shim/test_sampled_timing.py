"""FASTMON_TIMING=sampled, judged by the job's own CUDA events and the null GPU's stated rate."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from support.paths import A100, FASTMON, JOBS, NULLGPU, PYTHON
from support.shim_runs import run, run_unharmed

PEAK_FLOPS, GEMM_SHARE_OF_PEAK, GEMMS_IN_A_STEP = 312e12, 0.7, 17


@pytest.mark.alone
@pytest.mark.pytorch
def test_a_few_timed_steps_give_honest_figures(tmp_path):
    command = [NULLGPU, A100, PYTHON, Path(__file__).with_name("programs") / "torch_sampled.py"]
    job = run(tmp_path, command, PYTHONPATH=JOBS, FASTMON_TIMING="sampled", FASTMON_TIMING_EVERY=40)
    assert job.code == 0, job.errors
    own = json.loads(job.output)
    report = json.loads(subprocess.check_output([FASTMON, "report", "--json"], cwd=tmp_path))

    for rank in report["ranks"]:
        assert [step["flops"]["gemm"] for step in rank["steps"]] == own["flops"]
        kinds = "".join(
            "-" if step["unsampled"] else "T" if step["timeline"] else "?" for step in rank["steps"]
        )
        assert re.fullmatch(r"T{20,}(-+T{5,})+-*", kinds)
    assert [warning["code"] for warning in report["warnings"]] == ["sampled_timing"]
    assert report["stragglers"] == []

    summary = report["summary"]
    first = sum(step["warmup"] for step in report["ranks"][0]["steps"])
    last = first + summary["steps_averaged"]
    assert last > 80
    elapsed_s = own["ends_s"][last - 1] - own["ends_s"][first - 1]
    assert summary["step_time_s"] == pytest.approx(elapsed_s / (last - first), rel=0.02)
    assert summary["mfu"] == pytest.approx(sum(own["flops"][first:last]) / elapsed_s / PEAK_FLOPS, rel=0.02)
    caveats = summary["caveats"]
    assert caveats["step_time_s"]["certainty"] == "estimate"
    assert caveats["step_time_s"]["reason"] in caveats["mfu"]["reason"]

    assert sum(shape["calls"] for shape in report["shapes"]) == pytest.approx(GEMMS_IN_A_STEP)
    for shape in report["shapes"]:
        assert shape["share_of_peak"] == pytest.approx(GEMM_SHARE_OF_PEAK, rel=0.02)
    assert sum(row["calls"] * row["bytes"] for row in report["collectives"]) == pytest.approx(
        report["model"]["bytes"]
    )


def test_a_job_without_steps_is_timed_throughout(tmp_path):
    trace = run_unharmed(tmp_path, "launches", 99, FASTMON_TIMING="sampled").trace
    assert len(trace.all("gpu")) == len(trace.all("launch")) == 100

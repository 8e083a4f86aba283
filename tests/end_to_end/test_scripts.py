import os
import re
import subprocess

import pytest
from support.paths import NULLGPU, ROOT

CHECK_GPU = ROOT / "scripts/check-gpu"


def run(*command, cwd, **variables):
    return subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )


def test_demo_prints_a_report_that_fits_one_screen(tmp_path):
    done = run(ROOT / "scripts/demo", cwd=tmp_path, CUDA_VISIBLE_DEVICES="0,1")
    assert done.returncode == 0, done.stderr
    report = run(ROOT / "build/bin/fastmon", "report", cwd=tmp_path).stdout
    assert report in done.stdout
    lines = report.splitlines()
    # A busy machine can slow the job down, and then the report leads with that.
    assert re.match(r"(Slowed down(.+\n)+\n)?Model size: 124M \(124439808 params\)", report), report
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 80


@pytest.mark.alone
def test_check_gpu_runs_what_one_card_allows_and_keeps_the_traces(tmp_path):
    cases = ["gpt2", "gpt2-ddp", "overhead"]
    command = [NULLGPU, "NVIDIA H100 80GB HBM3", CHECK_GPU, "--output", tmp_path, "--rounds", "2", *cases]
    done = run(*command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="0")
    assert done.returncode == 0, done.stdout + done.stderr
    results = dict(re.findall(r"^(\S+) +(ok|skipped|measured|FAILED) ", done.stdout, re.MULTILINE))
    assert results == {"gpt2": "ok", "gpt2-ddp": "skipped", "overhead": "measured"}
    assert re.search(r"fastmon [+-][\d.]+% ± [\d.]+, with sampled timing [+-][\d.]+% ± ", done.stdout)
    assert list(tmp_path.glob("gpt2/traces/*.jsonl"))


def test_check_gpu_says_so_where_there_is_no_gpu(tmp_path):
    done = run(CHECK_GPU, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "sees no GPU" in done.stderr

"""Real PyTorch ranks on the null GPU, of which one may be 5% slower."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support.paths import A100, FASTMON, JOBS, NULLGPU, PYTHON, SHIM


@pytest.mark.alone
@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ([], {}, []),
        (["--ranks=3", "--steps=10"], {"NULLGPU_SLOW_DEVICE": "2:1.05"}, [(2, "slow_kernels")]),
        (["--slow-host=1"], {}, [(1, "slow_host")]),
    ],
    ids=["healthy", "slow kernels", "slow host"],
)
def test_the_slow_rank_and_no_other_is_named(tmp_path, arguments, variables, expected):
    variables = variables | {"LD_PRELOAD": SHIM, "FASTMON_DIR": tmp_path, "PYTHONPATH": JOBS}
    job = [NULLGPU, A100, PYTHON, Path(__file__).with_name("lagging_job.py"), *arguments]
    subprocess.run(job, env=os.environ | variables, check=True, timeout=300)
    report = json.loads(subprocess.check_output([FASTMON, "report", tmp_path, "--json"]))

    assert [(straggler["rank"], straggler["cause"]) for straggler in report["stragglers"]] == expected
    named = [finding["ranks"] for finding in report["findings"] if finding["code"] == "straggler"]
    assert named == [[rank] for rank, _ in expected]

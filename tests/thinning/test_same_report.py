"""One run of real PyTorch gives one report, from its full trace, its thinned trace and its log.

THINNED_CASES takes other end-to-end cases by name, or `all`.
"""

import dataclasses
import os

import pytest
from end_to_end.cases import CASES, Case
from end_to_end.running import CARDS, run_job
from support.paths import NULLGPU
from thinning.steady_runs import differences, report_of, thin

VARYING_FSDP = Case(
    "varying-fsdp2", "train.py --ranks 2 --parallel fsdp2 --vary-length --steps 12", [], gpus=2
)
NAMES = os.environ.get("THINNED_CASES", "varying-fsdp2").split(",")
CHOSEN = [case for case in [VARYING_FSDP, *CASES] if case.name in NAMES or NAMES == ["all"]]


@pytest.mark.parametrize("case", CHOSEN, ids=lambda case: case.name)
def test_summaries_give_the_report_of_the_full_trace(case, tmp_path):
    both = {"FASTMON_DETAIL": "full", "FASTMON_STDERR_SUMMARIES": "1"}
    case = dataclasses.replace(case, environment=case.environment | both)
    run_job(case, tmp_path, prefix=[NULLGPU, CARDS[case.capability]])
    full = report_of(tmp_path / "traces")
    assert full["ranks"][0]["steps"]
    assert differences(report_of(thin(tmp_path / "traces", tmp_path / "thinned")), full) == []
    assert differences(report_of(tmp_path / "job.log"), full) == []

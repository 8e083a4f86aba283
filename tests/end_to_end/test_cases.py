import pytest
from end_to_end.cases import CASES
from end_to_end.running import compare, run_job
from support.paths import A100, NULLGPU


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_report_agrees_with_the_job(case, tmp_path):
    run_job(case, tmp_path, prefix=[NULLGPU, A100])
    assert [row for row in compare(case, tmp_path) if not row.holds] == []

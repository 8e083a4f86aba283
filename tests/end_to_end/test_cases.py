import pytest
from end_to_end.cases import CASES
from end_to_end.running import CARDS, compare, is_installed, run_job
from support.paths import NULLGPU


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_report_agrees_with_the_job(case, tmp_path):
    if "flash_attn" in case.needs and not is_installed("flash_attn"):
        pytest.skip("needs conda-forge's flash-attn in the environment that FASTMON_PYTHON names")
    run_job(case, tmp_path, prefix=[NULLGPU, CARDS[case.capability]])
    assert [row for row in compare(case, tmp_path) if not row.holds] == []

"""Jobs whose shapes or branches depend on values: the worst case, or else no verdict of "fits"."""

import re

import pytest
from estimate.running import JOBS, estimate, estimate_json
from support.paths import PYTHON

ROWS = 4096
# Each matmul is made forward, for its weight's gradient and for its input's. The first input needs none.
FLOPS = 2 * ROWS * (2 * 64 * 256 + 3 * 256 * 8192)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def steered(*arguments, code=0):
    return estimate_json("--gpu H100", PYTHON, JOBS / "steered.py", *arguments, code=code)[0]


def codes_of(report):
    return [warning["code"] for warning in report["warnings"]]


def test_masks_select_all_and_tokens_spread_evenly_on_one_card():
    report, output = estimate_json("--gpu H100", PYTHON, JOBS / "selections.py", code=1)
    assert "all as expected" in output and report["estimate"]["worst_case"]


@pytest.mark.parametrize("way", ["mask", slow("count"), slow("shares")])
def test_a_head_behind_a_mask_gets_all_rows_and_the_verdict_says_so(way):
    report = steered(way)
    assert report["estimate"]["executed_flops"] == FLOPS
    assert re.fullmatch(r"fits, .* to spare, in the worst case .*", report["estimate"]["verdict"])
    (note,) = (warning["message"] for warning in report["warnings"] if warning["code"] == "worst_case")
    assert "steered.py:" in note


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("number", r"depends on a number .* steered\.py:\d+"),
        slow("share", r"which candidates win .* steered\.py:\d+"),
        slow("share-count", r"which candidates win .* steered\.py:\d+"),
        slow("rest", r"depends on a number .* steered\.py:\d+"),
        slow("skipped", r"65\.8K parameters that never ran"),
        slow("branch", r"needs more with other values at steered\.py:\d+"),
        slow("caught", r"went on after .* failed"),
        slow("pinned-varying", r"a mask at steered\.py:\d+ varies"),
    ],
)
def test_what_has_no_worst_case_is_undecided(way, reason):
    report = steered(way, code=2)
    result = report["estimate"]
    assert result["fits"] is None and re.search(reason, result["undecided"])
    assert result["verdict"].startswith("undecided at") and result["verdict"].endswith(result["undecided"])
    if way == "skipped":
        assert report["model"]["parameters"] == 65 * 256 + 257 * 8192 + 257 * 256


def test_a_failure_on_made_up_values_names_their_place():
    job = estimate("--gpu H100", PYTHON, JOBS / "steered.py", "bucket")
    assert job.returncode == 2 and re.search(r"made-up values at steered\.py:\d+", job.stderr)
    assert "--world-size" not in job.stderr


def test_a_dense_job_that_checks_and_logs_values_plainly_fits():
    report = steered("dense")
    result = report["estimate"]
    assert re.fullmatch(r"fits, [\d.]+ GiB to spare", result["verdict"])
    assert (result["undecided"], result["worst_case"]) == (None, False)
    assert "idle_weights" in codes_of(report)


@pytest.mark.slow
def test_a_mask_that_must_select_a_certain_number_does():
    report = steered("pinned")
    assert report["estimate"]["executed_flops"] == 2 * (ROWS * 2 * 64 * 256 + 8 * 3 * 256 * 8192)
    assert "true_masks" in codes_of(report)

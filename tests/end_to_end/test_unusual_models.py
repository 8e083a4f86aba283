"""Jobs whose ranks are not one process each, or whose model changes."""

import json

import pytest
from end_to_end.cases import Case
from end_to_end.running import read_report, run_job
from support.paths import A100, NULLGPU


def report_and_size(job, folder):
    run_job(Case(job, f"small_jobs.py {job}", []), folder, prefix=[NULLGPU, A100])
    return read_report(folder), json.loads((folder / "rank0.json").read_text())["models"][0]


@pytest.mark.parametrize(("job", "layout"), [("two_devices", "PP 2"), ("data_parallel", "DP 2")])
def test_one_process_on_two_devices(job, layout, tmp_path):
    report, size = report_and_size(job, tmp_path)
    assert report["world_size"] == 2
    assert report["parallelism"]["name"] == layout
    assert report["model"]["parameters"] == size["parameters"]


def test_weights_that_are_unfrozen_later_begin_a_segment(tmp_path):
    report, size = report_and_size("unfreezing", tmp_path)
    assert (report["model"]["parameters"], report["model"]["trainable"]) == (
        size["parameters"],
        size["trainable"],
    )
    first_layer = 1000 * 700 + 700
    assert [(one["first_step"], one["steps"], one["trainable"]) for one in report["segments"]] == [
        (0, 6, size["trainable"] - first_layer),
        (6, 6, size["trainable"]),
    ]
    assert report["segments"][1]["step_time_s"] == report["summary"]["step_time_s"]

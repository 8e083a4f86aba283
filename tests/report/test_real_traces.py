"""The report on traces from real GPUs."""

import functools
import json
import subprocess

import pytest
from support.paths import FASTMON


@functools.cache
def report_of(folder):
    return json.loads(subprocess.check_output([FASTMON, "report", folder, "--json"]))


def test_every_waterfall_adds_up_and_every_report_is_80_columns_wide(shared_traces):
    folders = [folder for folder in shared_traces.iterdir() if folder.is_dir()]
    assert folders
    for folder in folders:
        report = report_of(folder)
        parts, summary = report["waterfall"], report["summary"]
        assert sum(part["share"] for part in parts) == pytest.approx(1), folder.name
        assert min(part["share"] for part in parts) > -1e-9, folder.name
        if summary["mfu"] is None:
            assert summary["caveats"]["mfu"]["reason"], folder.name
        else:
            assert parts[-1]["share"] == pytest.approx(summary["mfu"]), folder.name
        costs = [finding["cost_s"] for finding in report["findings"] if finding["cost_s"] is not None]
        assert len(costs) <= 3
        assert costs == sorted(costs, reverse=True)
        text = subprocess.check_output([FASTMON, "report", "."], cwd=folder, text=True)
        assert max(map(len, text.splitlines())) <= 80, folder.name


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        # Recorded with no data-loader workers and in fp32, to show just these faults.
        ("resnet50-v100-workers0", {"input_pipeline", "fp32_matrices"}),
        ("resnet50-v100-ddp-single", {"fp32_matrices"}),
        ("toy-gp100-nosteps", {"launch_bound"}),
        ("llm-b200-inference", {"launch_bound"}),
    ],
)
def test_the_verdict_leads_with_the_known_fault(shared_traces, name, codes):
    findings = report_of(shared_traces / name)["findings"]
    assert {finding["code"] for finding in findings[: len(codes)]} == codes


def test_eight_profilers_that_started_apart_are_lined_up(shared_traces):
    report = report_of(shared_traces / "nanogpt-h100-8rank")
    large = [row for row in report["collectives"] if (row["bytes"] or 0) > 50e6]
    assert large
    for row in large:
        assert row["wait_s"] + row["transfer_s"] == pytest.approx(row["time_s"])
        # NVLink 4 carries 450 GB/s each way, and large collectives come within a factor of three of that.
        assert 150e9 < row["bus_bytes_per_s"] < 450e9
    # Rank 1 idles for 7 to 15 ms in three of the four steps, while the others sit in collectives.
    assert [(straggler["rank"], straggler["cause"]) for straggler in report["stragglers"]] == [
        (1, "slow_host")
    ]


def test_a_step_kernel_that_runs_many_times_a_step_gives_the_profilers_steps(shared_traces):
    folder = shared_traces / "resnet50-v100-ddp-single"
    command = [FASTMON, "report", folder, "--json", "--step-kernel", "multi_tensor_apply"]
    declared, annotated = json.loads(subprocess.check_output(command)), report_of(folder)
    assert len(declared["ranks"][0]["steps"]) == 5
    assert declared["summary"]["step_time_s"] == pytest.approx(annotated["summary"]["step_time_s"], rel=0.02)

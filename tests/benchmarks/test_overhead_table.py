"""The overhead table's arithmetic, on made-up rounds."""

import pytest
from benchmarks.cost import training

MODES = ["without", "empty_subscriber", "whole_graphs"]
JOB = training.Job("", 1, 1, 1, 4, 2, 1, comparisons=[(mode, "without") for mode in MODES[1:]])


def turn(step_s, cpu_s):
    watched = {"step_s": step_s, "cpu_s": cpu_s, "steps": 1, "called_back": 1, "activity_bytes": 10**6}
    return {
        "without": {"step_s": 1.0, "cpu_s": 2.0},
        "empty_subscriber": watched | {"cupti_status": 0},
        "whole_graphs": watched | {"cupti_status": 27},
    }


def test_the_headline_is_the_unpinned_mean_and_a_refused_watcher_costs_only_its_row(monkeypatch, tmp_path):
    unpinned = [turn(1.0, 2.5), turn(1.0, 2.5), turn(1.0, 2.5), turn(1.4, 2.5)]
    monkeypatch.setattr(training, "run_set", lambda *_: [unpinned, [turn(1.02, 2.0)] * 2])
    (row,), facts = training.measure("job", JOB, None, tmp_path)
    assert (row.mode, list(facts["faults"])) == ("empty_subscriber", ["whole_graphs"])
    assert (row.added, row.cpu.added, row.pinned.added) == pytest.approx((10, 25, 2))
    assert row.high - row.added == pytest.approx(3.18 * 20 / 2)

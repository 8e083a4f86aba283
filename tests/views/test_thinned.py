"""Traces that keep most steps only as summaries."""

import json
import subprocess

import pytest
from support.paths import FASTMON
from support.shim_runs import wait_until
from thinning.steady_runs import thin
from views import made_up_run as made
from views.made_up_run import fastmon
from views.viewers import read_perfetto, top_rows


def test_top_and_follow_read_only_the_end_of_a_long_trace(tmp_path):
    run = thin(made.write_run(tmp_path / "full", ranks=3, steps=1000, slow_rank=2), tmp_path / "thin")
    trace = run / "rank0.jsonl"
    trace.write_text(trace.read_text().replace('"n":100,', '"n":???,'))
    assert "damaged" in fastmon("report", run).stdout

    screen = fastmon("top", run).stdout
    assert "Warning" not in screen and "straggler" in screen
    figures = ["1,000", "4.00", "ms", f"{made.MFU:.1%}", "96.0", "MiB"]
    assert [[row[0], *row[2:8]] for row in top_rows(screen)] == [[rank, *figures] for rank in "201"]

    # The damage puts the means over the run in doubt, and not the recent figures.
    path = tmp_path / "job.prom"
    with subprocess.Popen(
        [FASTMON, "export", run, "--format=prometheus", "-o", path, "--follow"]
    ) as following:
        try:
            wait_until(path.exists)
        finally:
            following.terminate()
    once = fastmon("export", run, "--format=prometheus", "-o", "-").stdout
    pairs = zip(once.splitlines(), path.read_text().splitlines(), strict=True)
    unlike = {followed.partition("{")[0] for whole, followed in pairs if whole != followed}
    assert unlike == {
        f"fastmon_rank_recent_{name}" for name in ("mfu_ratio", "hfu_ratio", "model_flops_per_second")
    }


def test_steps_whose_gpu_times_never_came_are_in_no_table(tmp_path):
    full = made.write_run(tmp_path / "full", ranks=1, steps=12)
    records = map(json.loads, (full / "rank0.jsonl").read_text().splitlines())
    kept = [record for record in records if record["e"] != "gpu" or record["t"] < 8 * made.STEP_NS]
    (full / "rank0.jsonl").write_text(made.lines(kept))
    for run in (full, thin(full, tmp_path / "thin")):
        shapes = json.loads(fastmon("report", run, "--json").stdout)["shapes"]
        assert [shape["calls"] for shape in shapes] == pytest.approx([1] * 3)
        rate = 2 * made.SIZE**3 / made.GEMM_NS / 1e3
        assert [shape["tflops_per_s"] for shape in shapes] == pytest.approx([rate] * 3)


def test_perfetto_has_all_steps_and_says_what_is_not_exact(tmp_path):
    full = made.write_run(tmp_path / "full", steps=30, gathers=70)
    slices, notes = {}, {}
    for run in (full, thin(full, tmp_path / "thin")):
        notes[run.name] = fastmon("export", run, "--format=perfetto", "-o", f"{run}.pftrace").stderr
        slices[run.name] = read_perfetto(run.with_suffix(".pftrace"))[1].slices
    assert "FASTMON_DETAIL=full" in notes["thin"] and "FASTMON_DETAIL" not in notes["full"]

    def spans(kind, category, wanted=lambda _: True):
        return {(one["start"], one["end"]) for one in slices[kind][category] if wanted(one)}

    assert spans("thin", "step") == spans("full", "step")
    kept = spans("thin", "step", lambda step: "kernels" not in step)
    assert 3 <= len(kept) < 15

    def in_kept_step(one):
        return any(start <= one["start"] < end for start, end in kept)

    assert spans("thin", "kernel", in_kept_step) == spans("full", "kernel", in_kept_step)
    assert len(slices["thin"]["collective"]) == 30 * 71
    exact = spans("thin", "collective", lambda run: "placed" not in run)
    assert spans("full", "collective", in_kept_step) <= exact <= spans("full", "collective")
    assert not spans("full", "collective", lambda run: "placed" in run)

"""Traces that keep most steps only as summaries."""

from thinning.steady_runs import thin
from views import made_up_run as made
from views.made_up_run import fastmon
from views.viewers import read_perfetto, top_rows


def test_top_reads_only_the_end_of_a_long_trace(tmp_path):
    run = thin(made.write_run(tmp_path / "full", ranks=3, steps=1000, slow_rank=2), tmp_path / "thin")
    trace = run / "rank0.jsonl"
    trace.write_text(trace.read_text().replace('"n":100,', '"n":???,'))
    assert "damaged" in fastmon("report", run).stdout

    screen = fastmon("top", run).stdout
    assert "Warning" not in screen and "straggler" in screen
    figures = ["1,000", "4.00", "ms", f"{made.MFU:.1%}", "96.0", "MiB"]
    assert [[row[0], *row[2:8]] for row in top_rows(screen)] == [[rank, *figures] for rank in "201"]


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

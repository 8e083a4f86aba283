"""CSV in pandas, Perfetto's trace by its schema, and the care taken of files."""

import gzip
import json
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pandas
import pytest
from support.paths import FASTMON
from views import made_up_run as made
from views.made_up_run import fastmon
from views.viewers import read_perfetto

WRITERS = [["export", "--format", name, "--output"] for name in ("csv", "perfetto", "prometheus")]
WRITERS += [["report", "--html"]]


def export(traces, kind, path, *flags):
    result = fastmon("export", traces, "--format", kind, "--output", path, *flags)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return result.stderr


def test_csv_has_a_row_for_each_rank_and_step(tmp_path):
    export(made.write_run(tmp_path / "run", ranks=3, slow_rank=1), "csv", tmp_path / "steps.csv")
    rows = pandas.read_csv(tmp_path / "steps.csv")
    assert list(zip(rows["rank"], rows.step, strict=True)) == [(r, s) for r in range(3) for s in range(8)]
    settled = rows[~rows.warmup]
    assert list(settled.step_time_s) == pytest.approx([0.004] * 21)
    assert list(settled.mfu) == pytest.approx([made.MFU] * 21)
    assert list(settled.groupby("rank").compute_s.mean()) == pytest.approx([0.0031, 0.0034, 0.0031])
    assert set(settled.model_flops) == {made.STEP_FLOPS}
    assert set(settled.peak_allocated_bytes) == {made.PEAK_BYTES}
    assert set(settled.mfu_certainty) == {"exact"} and set(settled.timing) == {"measured"}
    assert rows.tokens.isna().all() and set(rows.tokens_certainty) == {"unknown"}


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t=", "\r="])
def test_csv_keeps_doubts_and_starts_no_formula(tmp_path, start):
    header = {"host": start + 'HYPERLINK("a,b")\n', "modelled": True, "world_size": 3}
    run = made.write_run(tmp_path / "run", shapeless=True, header=lambda _: header)
    assert "No trace of rank 2" in export(run, "csv", tmp_path / "steps.csv")
    rows = pandas.read_csv(tmp_path / "steps.csv")
    assert len(rows) == 16
    row = rows.iloc[-1]
    assert row.host.startswith("'") and 'HYPERLINK("a,b")' in row.host
    assert (row.mfu_certainty, row.timing, row.warnings) == ("lower_bound", "modelled", "missing_ranks")
    assert "unknown shape" in row.caveats


def test_csv_takes_the_options_of_the_report(tmp_path):
    run = made.write_run(tmp_path / "run")
    export(run, "csv", tmp_path / "steps.csv", "--flops-per-step", "4e11", "--peak-tflops", "100")
    row = pandas.read_csv(tmp_path / "steps.csv").iloc[-1]
    assert (row.model_flops, row.mfu, row.mfu_certainty) == (2e11, pytest.approx(0.5), "declared")


def test_perfetto_puts_hosts_whose_clocks_differ_on_one(tmp_path):
    def header(rank):
        return {"host": f"node{rank}\x1b[2J", "base_unix_s": made.BASE_S + 7 * rank, "modelled": True}

    assert "moved by up to 7.00 s" in export(
        made.write_run(tmp_path / "run", header=header), "perfetto", tmp_path / "t"
    )
    processes = read_perfetto(tmp_path / "t")
    assert "modelled" in processes[None].slices["note"][0]["title"]
    for rank in range(2):
        process, base_ns = processes[rank], made.BASE_S * 10**9
        assert process.name.startswith(f"Rank {rank}, node{rank}[2J")
        assert [step["end"] - base_ns for step in process.slices["step"]] == [
            made.STEP_NS * n for n in range(1, 9)
        ]
        assert process.slices["step"][-1]["mfu"] == pytest.approx(made.MFU)
        lengths = [kernel["end"] - kernel["start"] for kernel in process.slices["kernel"]]
        assert lengths == ([made.GEMM_NS] * 3 + [made.REDUCE_NS, made.UPDATE_NS]) * 8
        reduced = [(run["title"], run["bytes"], run["end"] - base_ns) for run in process.slices["collective"]]
        assert reduced == [
            ("all_reduce", made.REDUCED_BYTES, made.STEP_NS * n - made.UPDATE_NS) for n in range(1, 9)
        ]
        levels = [level for _, level in process.counters["Allocated"]]
        assert levels == [made.LASTING_BYTES] + [made.PEAK_BYTES, made.LASTING_BYTES] * 8


def test_perfetto_holds_every_kernel_of_a_profilers_trace(shared_traces, tmp_path):
    trace = shared_traces / "resnet50-a100-ddp"
    (path,) = trace.glob("*.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    lengths = sorted(round(event["dur"] * 1000) for event in events if event.get("cat") == "kernel")
    export(trace, "perfetto", tmp_path / "t")
    (process,) = (process for rank, process in read_perfetto(tmp_path / "t").items() if rank is not None)
    assert sorted(kernel["end"] - kernel["start"] for kernel in process.slices["kernel"]) == lengths
    assert len(process.slices["step"]) == 3 and process.slices["collective"]


def test_a_trace_without_steps_still_exports(shared_traces, tmp_path):
    trace = shared_traces / "nsys-h100-fsdp-a"
    export(trace, "perfetto", tmp_path / "t")
    assert sum(len(process.slices["kernel"]) for process in read_perfetto(tmp_path / "t").values()) == 4010
    assert "no steps" in export(trace, "csv", tmp_path / "steps.csv")
    assert pandas.read_csv(tmp_path / "steps.csv").empty


def test_a_report_past_the_file_size_limit_names_it(tmp_path):
    script = 'ulimit -f 1; "$0" report --json "$1" > "$2"'
    words = ["bash", "-c", script, FASTMON, made.write_run(tmp_path / "run"), tmp_path / "report.json"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 2 and "file size limit is 1024 bytes" in result.stderr


@pytest.mark.parametrize("writer", WRITERS, ids=lambda words: words[-2])
def test_a_file_is_replaced_only_by_force_and_only_whole(tmp_path, writer):
    run, folder = made.write_run(tmp_path / "run"), tmp_path / "out"
    folder.mkdir()

    def write(*words, file=folder / "file", **options):
        return fastmon(*writer, file, *words, **options)

    def contents():
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    def with_little_room(disposition):
        def limit():
            signal.signal(signal.SIGXFSZ, disposition)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

        return write(run, "--force", preexec_fn=limit)

    assert write(tmp_path / "absent").returncode == 2
    assert "cannot write" in with_little_room(signal.SIG_IGN).stderr
    assert contents() == {}

    (folder / "file").write_text("mine")
    refused = write(run)
    assert (refused.returncode, "--force" in refused.stderr) == (2, True)
    assert with_little_room(signal.SIG_IGN).returncode == 2
    limited = with_little_room(signal.SIG_DFL)
    assert limited.returncode == 2 and "file size limit is 500 bytes" in limited.stderr
    assert contents() == {"file": b"mine"}

    assert write(run, "--force", umask=0o022).returncode == 0
    assert contents() == {"file": write(run, file="-", text=False).stdout}
    assert (folder / "file").stat().st_mode & 0o777 == 0o644
    assert write(run, "--force").returncode == 0
    assert "is a trace" in write(run, "--force", file=run / "rank0.jsonl").stderr
    assert "No such file" in write(run, file=tmp_path / "absent/file").stderr


@pytest.mark.parametrize("writer", WRITERS, ids=lambda words: words[-2])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_force_keeps_a_files_mode_also_through_a_link(tmp_path, writer, mode):
    run, file, link = made.write_run(tmp_path / "run"), tmp_path / "file", tmp_path / "link"
    file.write_text("old")
    file.chmod(mode)
    link.symlink_to(file)
    assert fastmon(*writer, link, run, "--force", umask=0o022).returncode == 0
    assert (link.is_symlink(), file.stat().st_mode & 0o777, file.read_bytes() != b"old") == (True, mode, True)


@pytest.mark.parametrize("writer", WRITERS, ids=lambda words: words[-2])
def test_force_never_replaces_an_input(tmp_path, writer):
    run = made.write_run(tmp_path / "run")
    (run / "job.log").write_text("[fastmon-trace ab 1 1 of 2] KLUv\n")
    (run / "rank0.tail").write_text("the last operations")
    (tmp_path / "unread").write_text("named, though it is no trace")
    archive = Path(shutil.make_archive(tmp_path / "run", "zip", run))
    for file in [*run.iterdir(), tmp_path / "unread", archive]:
        before, link = file.read_bytes(), tmp_path / f"to-{file.stem}-{len(file.suffix)}"
        link.symlink_to(file)
        for name in file, link:
            done = fastmon(*writer, name, run, tmp_path / "unre*", "--force")
            assert (done.returncode, "Name another file" in done.stderr) == (2, True)
        assert file.read_bytes() == before

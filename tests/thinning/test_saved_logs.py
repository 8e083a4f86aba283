"""`fastmon report` reads the summaries that ranks sent to stderr, however the log was saved."""

import gzip
import itertools
import json
import subprocess

import pytest
from support.paths import FASTMON
from support.shim_runs import wait_until
from thinning.steady_runs import differences, flops_in, gemm_flops, report_of, steady_job, total_flops

STEPS = 90


def run_rank(folder, rank):
    variables = {"RANK": rank, "WORLD_SIZE": 2, "FASTMON_RUN_ID": "logged", "FASTMON_STDERR_SUMMARIES": 1}
    log = folder / f"{rank}.log"
    with log.open("w") as errors, steady_job(folder / "traces", stderr=errors, **variables) as job:
        # In three messages at least, so that either part of a cut log holds steps.
        for third in (1, 2, 3):
            job.order("steps", STEPS // 3)
            wait_until(lambda third=third: flops_in(log) == total_flops(third * STEPS // 3), 0.1)
        job.end()
    return log.read_text().splitlines()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of traces, and the lines of both ranks and of the job in turn."""
    folder = tmp_path_factory.mktemp("logged")
    rows = itertools.zip_longest(run_rank(folder, 0), run_rank(folder, 1), fillvalue="")
    return folder / "traces", [line for row in rows for line in (*row, "loss 2.31 [fastmon-trace é")]


def joined(lines, form="{}\n"):
    return "".join(map(form.format, lines)).encode()


SAVED = {
    "plain": joined,
    "torchrun": lambda lines: joined(lines, "[default1]:{}\n"),
    "srun": lambda lines: joined(lines, " 12: {}\n"),
    "kubectl": lambda lines: joined(lines, "[pod/a/b] 2026-01-02T03:04:05.123456789Z {}\n"),
    "docker": lambda lines: joined(json.dumps({"log": line + "\n"}).replace("/", "\\/") for line in lines),
    "progress bar": lambda lines: joined(lines, "\r 45%|###  | 9/20\x1b[A{}\x1b[0m\n"),
    "crlf": lambda lines: joined(lines, "{}\r\n"),
    "gzip": lambda lines: gzip.compress(joined(lines)),
    "after much output": lambda lines: b"loading\n" * 100_000 + joined(lines),
    "twice": lambda lines: joined(lines) * 2,
    "newest first": lambda lines: joined(reversed(lines)),
}


def test_a_log_gives_the_report_of_the_traces(run, tmp_path):
    traces, lines = run
    expected = report_of(traces)
    assert [len(rank["steps"]) for rank in expected["ranks"]] == [STEPS, STEPS]
    for name, save in SAVED.items():
        (tmp_path / "job.out").write_bytes(save(lines))
        assert differences(report_of(tmp_path / "job.out"), expected) == [], name

    half = len(lines) // 2
    (tmp_path / "job.out").write_bytes(joined(lines[half:]))
    (tmp_path / "job.out.1").write_bytes(joined(lines[:half]))
    assert differences(report_of(tmp_path), expected) == [], "rotated"
    assert differences(report_of(tmp_path, traces), expected) == [], "beside the traces"

    text = joined(lines)
    for part in (text[: len(text) * 3 // 4], text[len(text) // 2 :]):
        (tmp_path / "job.out").write_bytes(part)
        for rank in report_of(tmp_path / "job.out")["ranks"]:
            flops = " ".join(str(step["flops"]["gemm"]) for step in rank["steps"])
            assert flops and flops in " ".join(str(gemm_flops(step)) for step in range(STEPS))


def test_a_log_without_a_whole_summary_is_refused_with_the_cause(tmp_path):
    (tmp_path / "job.out").write_text("[fastmon-trace 1f 0 1 of 2] KLUv\n")
    printed = subprocess.run([FASTMON, "report", tmp_path / "job.out"], capture_output=True, text=True)
    assert printed.returncode != 0
    assert "cut off or damaged" in printed.stderr

"""`fastmon reduce | fastmon report -` without a launcher, as through ssh, against a report on the files."""

import gzip
import json
import random
import socket
import subprocess

import pytest
from scale.nodes import fastmon, figures, printed, spread, warnings_of
from support.paths import FASTMON


@pytest.fixture(scope="module")
def outputs(traces, tmp_path_factory):
    """Those of two nodes with disks of their own."""
    folder = tmp_path_factory.mktemp("disks")
    spread(traces, folder, {"a": [0, 1], "b": [2, 3]})
    step = {"SLURM_STEP_ID": 0}
    return [printed("reduce", "traces", folder=folder / node, SLURMD_NODENAME=node, **step) for node in "ab"]


def in_chunks(outputs, size, label=""):
    """As a forwarder of bytes merges them."""
    starts = range(0, max(map(len, outputs)), size)
    return "".join(label + output[start : start + size] for start in starts for output in outputs)


def shuffled(outputs):
    lines = "".join(outputs).splitlines(keepends=True)
    random.Random(0).shuffle(lines)
    return "".join(lines)


def each_line(outputs, spell):
    return "".join(map(spell, "".join(outputs).splitlines()))


MERGES = {
    "in turn": "".join,
    "twice": lambda outputs: "".join(outputs * 2),
    "shuffled": shuffled,
    "broken lines": lambda outputs: in_chunks(outputs, 4095),
    "labels inside lines": lambda outputs: in_chunks(outputs, 1000, "[1,0]<stdout>:"),
    "a terminal": lambda outputs: each_line(outputs, lambda line: f"node-1: {line}\r\n"),
    "JSON logs": lambda outputs: each_line(outputs, lambda line: json.dumps({"log": line + "\n"}) + "\n"),
    "a login's banner": lambda outputs: "".join("Welcome!\nLast login: today" + output for output in outputs),
}


@pytest.mark.parametrize("merge", MERGES)
def test_merged_output_gives_the_report_of_the_files(traces, outputs, merge):
    assert figures(text=MERGES[merge](outputs)) == figures(traces)


@pytest.mark.parametrize("flag", ["--json", "--details"])
def test_nodes_that_share_a_folder_and_each_send_all_do_no_harm(traces, flag):
    text = printed("reduce", traces) + printed("reduce", traces)
    assert printed("report", "-", flag, text=text) == printed("report", traces, flag)


def test_a_shared_folder_under_two_names(traces, tmp_path):
    (tmp_path / "mount").symlink_to(traces)
    assert figures(text=printed("reduce", traces) + printed("reduce", tmp_path / "mount")) == figures(traces)


def test_profiler_traces_of_real_gpus(shared_traces):
    folder = shared_traces / "nanogpt-h100-8rank"
    assert printed("report", "-", "--json", text=printed("reduce", folder) * 2) == printed(
        "report", folder, "--json"
    )


def test_saved_output_is_a_file_like_any_other(traces, outputs, tmp_path):
    (tmp_path / "a.out").write_text(outputs[0])
    (tmp_path / "b.out").write_bytes(gzip.compress(outputs[1].encode()))
    assert figures(tmp_path) == figures(traces)
    assert figures(tmp_path, traces) == figures(traces)
    assert "holds one" in fastmon("report", traces, "--html", tmp_path / "a.out", "--force").stderr
    command = f"{FASTMON} report --json <(cat a.out) <(zcat <b.out)"
    assert len(json.loads(subprocess.check_output(["bash", "-c", command], cwd=tmp_path))["ranks"]) == 4


def test_export_and_diff_read_it_too(traces, outputs, tmp_path):
    text, csv = "".join(outputs), ["export", "--format", "csv", "-o", "-"]
    assert fastmon(*csv, "-", text=text).stdout == fastmon(*csv, traces).stdout != ""
    assert (
        "kernels of 0 of"
        in fastmon("export", "-", "--format", "perfetto", "-o", tmp_path / "t", text=text).stderr
    )
    assert fastmon("diff", traces, "-", "--fail-on", "0.001%", text=text).returncode == 0
    assert (
        "read only once" in fastmon("export", "-", "--format=prometheus", "-o-", "--follow", text=text).stderr
    )


@pytest.mark.parametrize("kept", [0.3, 0.5])
def test_a_node_that_is_cut_off_is_named(outputs, kept):
    report = figures(text=outputs[1][: int(kept * len(outputs[1]))] + outputs[0])
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert "output of b is cut off" in warnings_of(report)["cut_off_nodes"]
    assert "ranks 2-3" in warnings_of(report)["missing_ranks"]


def test_the_newest_run_is_chosen_over_all_nodes(traces, tmp_path):
    spread(traces, tmp_path, {"new": [0, 1, 2, 3], "old": [0]})
    old = tmp_path / "old/traces/0.jsonl"
    header, rest = old.read_text().split("\n", 1)
    old.write_text(json.dumps(json.loads(header) | {"run": "older", "base_unix_s": 1}) + "\n" + rest)
    both = figures(tmp_path)
    assert "older" in warnings_of(both)["other_runs"]
    assert figures(text=printed("reduce", tmp_path / "old") + printed("reduce", tmp_path / "new")) == both
    assert figures(text=printed("reduce", tmp_path)) == both


def test_steps_are_cut_where_the_traces_are_read(traces, outputs):
    refused = fastmon("report", "-", "--step-kernel", "adam", text="".join(outputs))
    assert (refused.returncode, "another --step-kernel" in refused.stderr) == (2, True)
    text, cut = printed("reduce", traces, "--step-kernel", "adam"), ["--step-kernel", "adam", "--json"]
    assert printed("report", "-", *cut, text=text) == printed("report", traces, *cut)


def test_nothing_to_report_names_the_cause(outputs, tmp_path):
    def refusal(text):
        done = fastmon("report", "-", text=text)
        assert (done.returncode, done.stdout) == (2, "")
        return done.stderr

    assert "stdin: it is empty" in refusal("")
    assert "a is cut off" in refusal(outputs[0][:2000])
    folded = subprocess.check_output(["fold"], input=outputs[0], text=True)
    assert "`fastmon reduce`, but its lines are wrapped" in refusal(folded)
    absent, empty = fastmon("reduce", tmp_path / "absent"), fastmon("reduce", tmp_path)
    assert (absent.returncode, empty.returncode) == (2, 2)
    assert "absent: no such file" in refusal(absent.stdout)
    assert f"No traces were found on {socket.gethostname()}" in refusal(empty.stdout)


def test_the_command_has_no_use_for_mpi_or_a_listening_socket():
    assert "mpi" not in subprocess.check_output(["ldd", FASTMON], text=True).lower()
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", FASTMON], text=True)
    assert " listen@" not in symbols

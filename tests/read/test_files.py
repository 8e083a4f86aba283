"""Traces as people really keep them, and what is said about files that cannot be read."""

import gzip
import json
import lzma
import os
import pickle
import subprocess

import pytest
from read.inputs import SHIM, TORCH, nsight_export, refusal, report, save, warning, zstd
from support.paths import FASTMON


def torch_trace(rank, seconds_later=0):
    """The sample as another rank, or as recorded at another time. Its card is named after both."""
    return (
        TORCH.replace(b'"rank": 0', b'"rank": %d' % rank)
        .replace(b'"baseTimeNanoseconds": 0', b'"baseTimeNanoseconds": %d' % (seconds_later * 10**9))
        .replace(b"NVIDIA A100-SXM4-80GB", b"%d at %d" % (rank, seconds_later))
    )


def shim_trace(name, seconds_later=0, attempt=0):
    return (
        SHIM.replace(b'"run":"first"', b'"run":"%s","attempt":%d' % (name, attempt))
        .replace(b"1700000000", b"%d" % (1700000000 + seconds_later))
        .replace(b"NVIDIA A100-SXM4-80GB", b"%s %d" % (name, attempt))
    )


def cards(result):
    return [rank["device"] for rank in result["ranks"]]


PACKINGS = {
    "gzip": gzip.compress,
    "zstd": zstd,
    "gzip twice": lambda content: gzip.compress(gzip.compress(content)),
    "gzip members": lambda content: gzip.compress(content[:999]) + gzip.compress(content[999:]),
    "gzip with padding": lambda content: gzip.compress(content) + bytes(512),
    "zstd frames": lambda content: zstd(content[:999]) + zstd(content[999:]),
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("content", [TORCH, SHIM, nsight_export()], ids=["torch", "shim", "nsight"])
def test_compression_is_told_from_the_content(tmp_path, packing, content):
    plain = report(save(tmp_path / "trace.gz", content))
    assert report(save(tmp_path / "trace.gz", PACKINGS[packing](content))) == plain


@pytest.mark.parametrize("content", [TORCH, SHIM], ids=["torch", "shim"])
def test_windows_text_reads_the_same(tmp_path, content):
    plain = report(save(tmp_path / "trace", content))
    assert report(save(tmp_path / "trace", b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))) == plain


def test_the_order_of_keys_and_events_does_not_matter(tmp_path):
    # Moves the times to where a double holds them.
    trace = json.loads(TORCH.replace(b"17000000000", b"17"))
    plain = report(save(tmp_path / "trace", json.dumps(trace).encode()))
    trace["traceEvents"].sort(key=lambda event: event["ts"])
    assert report(save(tmp_path / "trace", json.dumps(trace, sort_keys=True, indent=1).encode())) == plain


def test_a_cut_off_gzip_file_gives_what_it_holds(tmp_path):
    result = report(save(tmp_path / "trace", gzip.compress(TORCH)[:-100]))
    assert "gzip data is cut off" in warning(result, "cut_off")
    assert result["ranks"][0]["whole_trace"]["flops"]["gemm"] == 2 * 32 * 64 * 128


def test_a_wrong_checksum_is_reported(tmp_path):
    assert warning(report(save(tmp_path / "trace", gzip.compress(TORCH)[:-8] + bytes(8))), "damaged")


def test_folders_and_globs_with_other_files_among_them(tmp_path):
    for rank in range(2):
        save(tmp_path / f"node{rank}/trace", torch_trace(rank))
    save(tmp_path / "node0/config.json", b'{"layers": 12}')
    save(tmp_path / "node0/.hidden", b"")
    os.mkfifo(tmp_path / "node1/pipe")
    result = report(tmp_path)
    assert cards(result) == ["0 at 0", "1 at 0"]
    assert "config.json" in warning(result, "skipped_file")
    assert ".hidden" not in warning(result, "skipped_file")
    assert cards(report(tmp_path / "node*/tr*", tmp_path / "node0/trace")) == cards(result)


def test_the_newest_of_several_profiler_cycles_is_reported(tmp_path):
    for rank, later in [(0, 0), (1, 0), (0, 60), (1, 60)]:
        save(tmp_path / f"{rank}-{later}.json", torch_trace(rank, later))
    result = report(tmp_path)
    assert cards(result) == ["0 at 60", "1 at 60"]
    assert "1-0.json" in warning(result, "other_runs")
    (tmp_path / "1-60.json").unlink()
    assert cards(report(tmp_path)) == ["0 at 60"]


def test_ranks_stay_together_however_their_clocks_differ(tmp_path):
    for rank, later in [(0, 0), (1, 86400)]:
        save(tmp_path / f"{rank}.json", torch_trace(rank, later))
    assert len(cards(report(tmp_path))) == 2


def test_the_newest_run_is_the_default(tmp_path):
    save(tmp_path / "fastmon-traces/a/rank0.jsonl", shim_trace(b"new", 60))
    save(tmp_path / "fastmon-traces/b/rank0.jsonl", shim_trace(b"old"))
    result = report(cwd=tmp_path, env={})
    assert cards(result) == ["new 0"]
    assert not warning(result, "other_runs")
    assert cards(report(env={"FASTMON_DIR": tmp_path / "fastmon-traces/b"})) == ["old 0"]


def test_runs_and_attempts_in_one_folder(tmp_path):
    save(tmp_path / "a", shim_trace(b"old"))
    save(tmp_path / "b", shim_trace(b"new", 60))
    save(tmp_path / "c", shim_trace(b"new", 120, attempt=1))
    result = report(tmp_path)
    assert cards(result) == ["new 1"]
    assert "old" in warning(result, "other_runs")
    assert warning(result, "earlier_attempts")


def test_no_traces(tmp_path):
    assert "No traces in fastmon-traces" in refusal(cwd=tmp_path, env={})
    assert "fastmon run" in refusal(tmp_path)
    assert "no such file" in refusal(tmp_path / "absent")
    assert "No file matches" in refusal(tmp_path / "*.json")


REFUSED = {
    "is empty": b"",
    "not a trace": b'{"name": "a package"}',
    "nsys export --type sqlite": b"NVIDIA Tegra Profiler Report 2025@1\n",
    "neither gzip nor zstd": lzma.compress(TORCH),
    "UTF-16": TORCH.decode().encode("utf-16"),
    "no GPU events": TORCH[: TORCH.index(b',\n    {"ph": "X", "cat": "kernel"')] + b"]}",
    "128 levels": b'{"traceEvents": ' + b"[" * 100_000,
    "format 1": SHIM.replace(b'"version":2', b'"version":1'),
    "not one JSON object a line": b"# saved from the cluster\n" + SHIM,
    "newer fastmon": SHIM.replace(b'"version":2', b'"version":999'),
    "memory snapshot": pickle.dumps(
        {"segments": [{"device": 0, "total_size": 2**21}], "device_traces": [[]]}
    ),
    "flight recorder": pickle.dumps({"version": "2.10", "pg_config": {}, "entries": []}, protocol=2),
    "flight recorder,": b'{"entries": [{"profiling_name": "nccl:all_reduce"}], "version": "2.10"}',
    "Python pickle": pickle.dumps({"loss": [1.0]}),
    "XPlane": b"\n\x0f\x12\r/device:GPU:0",
    "safetensors": (40).to_bytes(8, "little") + b'{"w":{"dtype":"F32","data_offsets":[0,4]}}',
    "execution trace": b'{"schema": "1.1.1-chakra.0.0.4", "pid": 1, "nodes": []}',
    "first line is cut off": SHIM[:50],
    "carriage return": SHIM.replace(b"\n", b"\r"),
    "lost its first line": SHIM.split(b"\n", 1)[1],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, cause):
    message = refusal(save(tmp_path / "renamed", REFUSED[cause]))
    assert cause in message
    assert "renamed" in message


def test_a_saved_report_is_named_as_such_and_diff_takes_it_through_a_pipe(tmp_path):
    saved = json.dumps(report(save(tmp_path / "trace", TORCH))).encode()
    assert "saved report" in refusal(save(tmp_path / "saved", saved))
    done = subprocess.run(
        [FASTMON, "diff", "/dev/stdin", tmp_path / "trace"], input=saved, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("content", [TORCH, zstd(SHIM), nsight_export()], ids=["torch", "shim", "nsight"])
def test_a_trace_may_come_through_a_pipe(tmp_path, content):
    save(tmp_path / "stdin", content)
    assert report("-", input=content) == report("stdin", cwd=tmp_path)


def test_a_pipe_that_nobody_writes_to_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "it is empty" in refusal(tmp_path / "pipe")


def test_a_search_that_ends_at_a_limit_or_in_a_deleted_folder_says_so(tmp_path):
    save(tmp_path / "deep/1/2/3/4/trace", TORCH)
    assert "3 levels" in refusal(tmp_path / "deep")
    assert "256 MiB" in refusal(save(tmp_path / "log", zstd((b"loss 2.3 " * 100 + b"\n") * 1000) * 300))
    gone = tmp_path / "gone"
    gone.mkdir()
    assert "working folder has been deleted" in refusal(cwd=gone, env={}, preexec_fn=gone.rmdir)


def test_limits_on_size(tmp_path):
    assert "64 MiB" in refusal(save(tmp_path / "trace", zstd(b'{"traceEvents": [{"name": "' + b"x" * 2**26)))
    os.truncate(tmp_path / "trace", 65 * 2**30)
    assert "64 GiB" in refusal(tmp_path / "trace")


def test_a_trace_from_rocm_says_so(tmp_path):
    result = report(save(tmp_path / "trace", TORCH.replace(b"cudaLaunchKernel", b"hipLaunchKernel")))
    assert "ROCm" in warning(result, "rocm")

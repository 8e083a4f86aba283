"""The `fastmon` command as a user meets it: options, exit codes, colour, and diff as a check in CI."""

import json
import os
import pty
import subprocess

import pytest
from support.paths import A100, FASTMON

# One bf16 GEMM of 2 × 4096³ FLOPs in each step of 1 ms.
SIZE = 4096
MFU = 2 * SIZE**3 / 312e12 / 1e-3


def write_trace(path, step_us=1000, card=A100, kernel="ampere_bf16_s16816gemm_bf16_128x128_nn"):
    """A torch.profiler trace of eight steps."""
    events = []
    for step in range(8):
        start, ids = step * step_us, {"External id": step + 1, "correlation": step + 1}
        shapes = {"Input Dims": [[SIZE, SIZE]] * 2, "Input type": ["c10::BFloat16"] * 2}
        for category, name, begin, length, args in [
            ("user_annotation", f"ProfilerStep#{step}", 0, step_us, {}),
            ("cpu_op", "aten::mm", 2, 20, ids | shapes),
            ("cuda_runtime", "cudaLaunchKernel", 5, 5, ids),
            ("kernel", kernel, 20, step_us - 20, ids | {"device": 0, "stream": 7}),
        ]:
            place = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 100, "tid": 100}
            span = {"ph": "X", "cat": category, "name": name, "ts": start + begin, "dur": length}
            events.append(span | place | {"args": args})
    header = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": card}]}
    path.write_text(json.dumps(header | {"traceEvents": events}))
    return path


def fastmon(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 60} | options
    return subprocess.run([FASTMON, *map(str, arguments)], **options)


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "usual.json")


@pytest.mark.parametrize("command", [[], ["run"], ["report"], ["diff"]])
def test_help_has_an_example(command):
    result = fastmon(*command, "--help")
    assert result.returncode == 0
    assert "Example" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_run_hands_its_words_on_untouched():
    words = ["--json", "--", "[a,b]", "", "report", "-h"]
    result = fastmon("run", "--", "printf", "%s|", *words)
    assert (result.returncode, result.stdout) == (0, "|".join(words) + "|")
    assert fastmon("run", "--").returncode == 2


def test_version():
    assert fastmon("--version").stdout.startswith("fastmon 0.")


@pytest.mark.parametrize(
    "option",
    [
        "--attention=half",
        "--peak-tflops=-1",
        "--peak-tflops=nan",
        "--peak-tflops=fp12=5",
        "--no-such-thing",
        "--parameters=1.5",
        "--flops-per-step=1,000",
    ],
)
def test_a_bad_option_is_named_and_exits_with_2(trace, option):
    result = fastmon("report", trace, option)
    assert (result.returncode, result.stdout) == (2, "")
    assert option.split("=")[0] in result.stderr


def test_nothing_to_read_and_nowhere_to_write_exit_with_2(trace, tmp_path):
    assert fastmon("report", tmp_path / "absent").returncode == 2
    with open("/dev/full", "w") as full:
        assert fastmon("report", trace, capture_output=False, stdout=full).returncode == 2


def test_json_has_the_promised_keys(trace):
    report = json.loads(fastmon("report", trace, "--json").stdout)
    assert (report["schema"], report["timing"], report["world_size"]) == (1, "measured", 1)
    assert report["model"].keys() >= {"parameters", "trainable", "bytes", "exact", "method"}
    assert report["parallelism"].keys() >= {"replicate", "shard", "tensor", "pipeline"}
    assert report["summary"].keys() >= {"step_time_s", "tokens_per_step", "tokens_per_s", "mfu", "hfu"}
    assert report["summary"]["mfu"] == pytest.approx(MFU, rel=0.01)
    (rank,) = report["ranks"]
    assert (rank["rank"], rank["device"]) == (0, A100)
    assert rank["parameters"].keys() >= {"local", "local_trainable"}
    assert rank["memory"].keys() >= {"peak_allocated_bytes", "peak_reserved_bytes"}
    assert [step["flops"]["gemm"] for step in rank["steps"]] == [2 * SIZE**3] * 8


@pytest.mark.parametrize("peak", ["624", "bf16=624,fp32=1", "1,bf16=624"])
def test_an_unknown_card_has_no_mfu_until_its_peak_is_given(tmp_path, peak):
    trace = write_trace(tmp_path / "trace.json", card="NVIDIA A100 Ultra")
    text = fastmon("report", trace).stdout
    assert "MFU: unknown" in text
    assert "TFLOP/s" in text
    summary = json.loads(fastmon("report", trace, "--json", "--peak-tflops", peak).stdout)["summary"]
    assert summary["mfu"] == pytest.approx(MFU / 2, rel=0.01)
    assert summary["caveats"]["mfu"]["certainty"] == "declared"


def test_each_shape_has_its_speed(trace):
    (shape,) = json.loads(fastmon("report", trace, "--json").stdout)["shapes"]
    assert shape["sizes"] == {"m": SIZE, "n": SIZE, "k": SIZE, "batch": 1}
    assert shape["share_of_peak"] == pytest.approx(2 * SIZE**3 / 312e12 / 980e-6)
    assert "gemm 4096×4096×4096" in fastmon("report", trace, "--details").stdout


def test_declared_figures_are_used_and_marked(trace):
    options = ["--parameters=7e9", "--flops-per-step=tf32=78e9", "--step-kernel=s16816gemm"]
    report = json.loads(fastmon("report", trace, "--json", *options).stdout)
    model, summary = report["model"], report["summary"]
    assert (model["parameters"], model["exact"]) == (7_000_000_000, False)
    assert (summary["step_time_s"], summary["mfu"]) == pytest.approx((1e-3, 0.5))
    marks = [model["caveats"]["parameters"], summary["caveats"]["step_time_s"], summary["caveats"]["mfu"]]
    assert [mark["certainty"] for mark in marks] == ["declared"] * 3
    assert fastmon("report", trace, *options).stdout.count("declared") == 3
    assert 'has "adam" in its name' in fastmon("report", trace, "--step-kernel=adam").stdout


def on_a_terminal(trace, **variables):
    screen, terminal = pty.openpty()
    fastmon("report", trace, capture_output=False, stdout=terminal, env={"TERM": "xterm"} | variables)
    text = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    return text


def test_colour_only_on_a_terminal_and_never_from_a_trace(tmp_path):
    trace = write_trace(tmp_path / "trace.json", card="\x1b[2J", kernel="\x1b]0;title\x07gemm")
    assert "\x1b" not in fastmon("report", trace).stdout
    assert b"\x1b[1m" in on_a_terminal(trace)
    assert b"\x1b[2J" not in on_a_terminal(trace)
    assert b"\x1b" not in on_a_terminal(trace, NO_COLOR="1")


@pytest.mark.parametrize(
    ("limit", "code"),
    [("5%", 1), ("15%", 0), ("step-time=9%", 1), ("mfu=15%,step-time=15%", 0), ("memory=5%", 2), ("5", 2)],
)
def test_diff_fails_on_a_regression(trace, tmp_path, limit, code):
    slower = write_trace(tmp_path / "slower.json", step_us=1100)
    assert fastmon("diff", "--fail-on", limit, trace, slower).returncode == code


def test_diff_takes_a_saved_report_as_its_baseline(trace, tmp_path):
    baseline = tmp_path / "baseline.json"
    baseline.write_text(fastmon("report", trace, "--json").stdout)
    other = write_trace(tmp_path / "other.json", step_us=1100, kernel="cutlass_gemm")
    result = fastmon("diff", baseline, other, "--json")
    assert result.returncode == 0
    diff = json.loads(result.stdout)
    assert diff["summary"]["step_time_s"]["change"] == pytest.approx(0.1, abs=0.005)
    calls = [(kernel["calls_before"], kernel["calls_after"]) for kernel in diff["kernels"]]
    assert calls == [(0, pytest.approx(1)), (pytest.approx(1), 0)]

"""A kernel that the table does not know may multiply, so the figures that it could change are bounds."""

import json
import subprocess

import pytest
from support.paths import FASTMON

GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn"
ADAM = (
    "void at::native::multi_tensor_apply_kernel<FusedOptimizerTensorListMetadata<4>, FusedAdamMathFunctor>()"
)
SIZE, LAYERS, GEMM_NS = 4096, 4, 600_000
A100_BF16_FLOPS_PER_S = 312e12


def write_trace(path, extra, extra_ns, gemm_kernel=GEMM):
    """Ten steps on an A100, without gaps. After each layer's forward GEMM, the kernel `extra` runs."""
    records = [
        {"e": "header", "format": "fastmon-trace", "version": 2, "base_unix_s": 1_790_000_000, "pid": 1},
        {"e": "device", "t": 1, "name": "NVIDIA A100-SXM4-80GB", "major": 8, "multiprocessors": 108},
    ]
    ids = {gemm_kernel: 1, extra: 2, ADAM: 3}
    records += [{"e": "kernel", "t": 1, "dev": -1, "k": number, "name": name} for name, number in ids.items()]
    now = 1000

    def launch(name, duration, **fields):
        nonlocal now
        common = {"t": now, "id": len(records), "s": 7, "k": ids[name]}
        records.extend([{"e": "launch", **common, **fields}, {"e": "gpu", "ns": duration, **common}])
        now += duration

    def gemm(layer, ta=False, tb=False, **phase):
        call = len(records)
        shape = {"m": SIZE, "n": SIZE, "k": SIZE, "ta": ta, "tb": tb, "a": f"{layer + 1 << 32:x}"}
        records.append({"e": "gemm", "t": now, "call": call, "type": "bf16", **shape, **phase})
        launch(gemm_kernel, GEMM_NS, call=call, **phase)

    for _ in range(10):
        for layer in range(LAYERS):
            gemm(layer, ta=True)
            launch(extra, extra_ns)
        for layer in reversed(range(LAYERS)):
            gemm(layer, th=1, ph="bwd")
            gemm(LAYERS, tb=True, th=1, ph="bwd")
        launch(ADAM, 1000)
    records.append({"e": "end", "t": now})
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))
    return path


def report_of(path):
    return json.loads(subprocess.check_output([FASTMON, "report", path, "--json"]))


def counted_mfu(extra_ns):
    step_s = (LAYERS * (3 * GEMM_NS + extra_ns) + 1000) / 1e9
    return 3 * LAYERS * 2 * SIZE**3 / A100_BF16_FLOPS_PER_S / step_s


def test_an_unknown_kernel_that_takes_half_the_step_makes_bounds_and_gets_no_advice(tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", "_chunk_scan_fwd_kernel", 3 * GEMM_NS)
    report = report_of(trace)
    summary = report["summary"]
    assert summary["mfu"] == pytest.approx(counted_mfu(3 * GEMM_NS))
    for key in ("mfu", "hfu", "model_tflops_per_s", "executed_tflops_per_s"):
        caveat = summary["caveats"][key]
        assert caveat["certainty"] == "lower_bound"
        assert "_chunk_scan_fwd_kernel" in caveat["reason"]
        assert "50.0%" in caveat["reason"]
    assert {step["flops"]["certainty"] for step in report["ranks"][0]["steps"]} == {"lower_bound"}
    assert [row["name"] for row in report["kernels"] if row["class"] == "unknown"] == [
        "_chunk_scan_fwd_kernel"
    ]
    shares = {part["code"]: part["share"] for part in report["waterfall"]}
    assert shares["unknown_kernels"] == pytest.approx(0.5, abs=1e-3)
    assert shares["other_kernels"] == pytest.approx(0, abs=1e-3)
    assert report["findings"] == []

    known = write_trace(tmp_path / "known.jsonl", "gelu_forward_kernel", 3 * GEMM_NS)
    diff = json.loads(subprocess.check_output([FASTMON, "diff", known, trace, "--json"]))
    changes = {part["code"]: part["after_s"] - part["before_s"] for part in diff["time"]}
    assert changes["unknown_kernels"] == pytest.approx(LAYERS * 3 * GEMM_NS / 1e9)
    assert changes["matrix_kernels"] == pytest.approx(0, abs=1e-9)


def test_a_matmul_fused_with_a_norm_is_not_taken_for_the_norm(tmp_path):
    report = report_of(write_trace(tmp_path / "t.jsonl", "rmsnorm_matmul_kernel", GEMM_NS))
    assert report["summary"]["caveats"]["mfu"]["certainty"] == "lower_bound"
    assert report["findings"] == []


@pytest.mark.parametrize(
    ("extra", "extra_ns", "gemm_kernel"),
    [
        pytest.param("_chunk_scan_fwd_kernel", 5000, GEMM, id="too short to matter"),
        pytest.param("gelu_forward_kernel", GEMM_NS, GEMM, id="elementwise"),
        pytest.param("gelu_forward_kernel", GEMM_NS, "next_years_tile_128", id="launched by cuBLAS"),
    ],
)
def test_the_mfu_stays_exact(tmp_path, extra, extra_ns, gemm_kernel):
    summary = report_of(write_trace(tmp_path / "t.jsonl", extra, extra_ns, gemm_kernel))["summary"]
    assert summary["mfu"] == pytest.approx(counted_mfu(extra_ns))
    assert "mfu" not in summary["caveats"]


@pytest.mark.parametrize("name", ["dispatch", "combine", "cached_notify", "notify_dispatch"])
def test_deep_ep_is_communication(tmp_path, name):
    report = report_of(write_trace(tmp_path / "t.jsonl", f"dpsk::ep::internode::{name}", GEMM_NS))
    assert report["summary"]["time"]["exposed_communication_s"] == pytest.approx(LAYERS * GEMM_NS / 1e9)
    assert [finding["code"] for finding in report["findings"]] == ["exposed_communication"]

"""Model size and peak memory from traces recorded on real GPUs."""

import json
import subprocess

import pytest
from support.paths import A100, FASTMON, NULLGPU, PYTHON


def report_and_truth(traces, name):
    files = json.loads((traces / "expected.json").read_text())["sets"][name]["files"]
    printed = subprocess.run([FASTMON, "report", traces / name, "--json"], capture_output=True, check=True)
    truth = next(iter(files.values()))["truth"]
    return json.loads(printed.stdout), {key: figure["value"] for key, figure in truth.items()}


@pytest.mark.parametrize(
    "name", ["resnet50-v100-workers0", "resnet50-a100-ddp", "resnet50-v100-ddp-single", "nanogpt-h100-8rank"]
)
def test_trainable_parameters_are_exact(shared_traces, name):
    report, truth = report_and_truth(shared_traces, name)
    per_step = truth.get("gradient_elements_per_step") or truth["allreduce_elements_per_step"]
    assert report["model"]["trainable"] == per_step[0]
    assert "trainable" not in report["model"]["caveats"]


@pytest.mark.parametrize("name", ["recsys-a100-eager", "recsys-a100-graphs"])
def test_fused_embedding_tables_leave_a_lower_bound(shared_traces, name):
    report, truth = report_and_truth(shared_traces, name)
    assert report["model"]["trainable"] == pytest.approx(truth["gradient_elements_per_step"][0], rel=1e-6)
    assert report["model"]["caveats"]["trainable"]["certainty"] == "lower_bound"


@pytest.mark.parametrize("model", ["bert-small", "qwen05b", "owlv2"])
def test_peak_memory_is_exact(shared_traces, model):
    report, truth = report_and_truth(shared_traces, f"{model}-h100-inference")
    memory = report["ranks"][0]["memory"]
    assert {kind: memory[f"peak_{kind}_bytes"] for kind in ("allocated", "reserved")} == truth[
        "peak_memory_bytes"
    ]


PROFILED = """
import sys, torch
layer = torch.nn.Linear(64, 64).cuda()
with torch.profiler.profile(record_shapes=True) as profile:
    for _ in range(3):
        layer(torch.ones(8, 64).cuda()).sum().backward()
profile.export_chrome_trace(sys.argv[1])
"""


def test_times_are_modelled_only_if_profiled_on_the_null_gpu(shared_traces, tmp_path):
    subprocess.run([NULLGPU, A100, PYTHON, "-c", PROFILED, tmp_path / "trace.json"], check=True, timeout=300)
    printed = subprocess.run([FASTMON, "report", tmp_path, "--json"], capture_output=True, check=True)
    assert json.loads(printed.stdout)["timing"] == "modelled"
    assert report_and_truth(shared_traces, "resnet50-a100-ddp")[0]["timing"] == "measured"

"""Model size and peak memory from traces recorded on real GPUs."""

import json
import subprocess

import pytest
from support.paths import FASTMON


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

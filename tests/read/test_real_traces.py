"""FLOPs and kernel classes in traces from real GPUs, against references that fastmon had no part in."""

import collections
import csv
import functools
import gzip
import json
import subprocess

import pytest
from support.paths import FASTMON


@functools.cache
def report(path):
    done = subprocess.run([FASTMON, "report", "--json", path], capture_output=True, check=True)
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def sets(shared_traces):
    return json.loads((shared_traces / "expected.json").read_text())["sets"]


@pytest.mark.parametrize("model", ["bert-small", "qwen05b", "owlv2"])
def test_forward_flops_match_the_references(shared_traces, sets, model):
    name = f"{model}-h100-inference"
    truth = sets[name]["files"]["rank0.json.gz"]["truth"]
    flops = report(shared_traces / name)["ranks"][0]["whole_trace"]["flops"]
    for ours, theirs in [("gemm", "gemm_flops"), ("conv", "conv_flops"), ("attention", "sdpa_flops")]:
        expected = truth[theirs]["value"] if theirs in truth else 0
        assert flops[ours] == pytest.approx(expected, rel=0.005), ours


def resnet50_convolutions():
    """Yields each layer's multiply-adds for one 224 × 224 image, with the stride in the 3 × 3 layers."""
    yield 112**2 * 64 * 3 * 7**2
    channels, size = 64, 56
    for width, blocks, first_stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for block in range(blocks):
            yield size**2 * width * channels
            if block == 0:
                size //= first_stride
                yield size**2 * 4 * width * channels
            yield size**2 * width * width * 3**2
            yield size**2 * 4 * width * width
            channels = 4 * width


def test_resnet50_matches_its_layer_shapes(shared_traces):
    batch = 32
    first, *others = resnet50_convolutions()
    steps = report(shared_traces / "resnet50-v100-workers0")["ranks"][0]["steps"]
    assert len(steps) == 6
    for step in steps:
        # Forward, and two gradients; the image needs none.
        assert step["flops"]["conv"] == 2 * batch * (2 * first + 3 * sum(others))
        assert step["flops"]["gemm"] == 2 * batch * 3 * 2048 * 1000


@pytest.mark.parametrize(
    ("name", "option"), [("resnet50-a100-ddp", "record_shapes=True"), ("nsys-h100-fsdp-a", "emit_nvtx")]
)
def test_without_shapes_the_option_is_named(shared_traces, name, option):
    result = report(shared_traces / name)
    assert result["summary"]["mfu"] is None
    assert any(option in warning["message"] for warning in result["warnings"])


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_real_trace_cut_in_the_middle_is_partial(shared_traces, tmp_path, share):
    whole = gzip.decompress((shared_traces / "resnet50-a100-ddp/rank0.json.gz").read_bytes())
    (tmp_path / "cut").write_bytes(whole[: int(share * len(whole))])
    assert "cut_off" in [warning["code"] for warning in report(tmp_path / "cut")["warnings"]]


def class_of_op(op):
    """Model-labelled. None for ops whose names do not say what they do."""
    if "convolution" in op:
        return "convolution"
    if "attention" in op or "flash_attn" in op.split("::")[0]:
        return "attention" if "::" in op else None
    if op.startswith("nccl:") or op == "record_param_comms":
        return "communication"
    if op.startswith("aten::_foreach_"):
        return "optimizer"
    if op.startswith("aten::"):
        return "matrix" if op.endswith("mm") else "other"
    return None


def test_classes_agree_with_the_launching_ops(shared_traces, sets):
    allowed = collections.defaultdict(set)
    with (shared_traces / "kernel-names.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE):
            allowed[row["kernel"]] |= {class_of_op(row["launching_op"])} - {None}

    for name in sets:
        kernels = report(shared_traces / name)["kernels"]
        labelled = [kernel for kernel in kernels if allowed[kernel["name"]] and kernel["class"] != "copy"]
        assert labelled, name
        wrong = [kernel for kernel in labelled if kernel["class"] not in allowed[kernel["name"]]]
        assert sum(kernel["share"] for kernel in wrong) <= 0.01, (name, wrong)

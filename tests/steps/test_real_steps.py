"""Steps and timelines in traces from real GPUs, against the profiler's own marks and other tools' reports."""

import gzip
import itertools
import json
import re
import statistics
import subprocess

import pytest
from support.paths import FASTMON

ANNOTATED = [
    "nanogpt-h100-8rank",
    "resnet50-v100-workers0",
    "resnet50-a100-ddp",
    "resnet50-v100-ddp-single",
    "recsys-a100-eager",
    "recsys-a100-graphs",
    "recsys-128rank-sampled",
]


def ranks_of(path):
    return json.loads(subprocess.check_output([FASTMON, "report", "--json", path]))["ranks"]


def lengths(steps):
    return [step["end_ns"] - step["start_ns"] for step in steps]


def differences(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.fixture(scope="module")
def files_of(shared_traces):
    """The files of a set, each with its reference figures."""
    sets = json.loads((shared_traces / "expected.json").read_text())["sets"]
    return lambda name: [
        (shared_traces / name / file, {key: figure["value"] for key, figure in facts["truth"].items()})
        for file, facts in sets[name]["files"].items()
    ]


@pytest.fixture
def stripped(tmp_path):
    """Copies a trace with its marks of steps and optimizers renamed to nothing that a reader knows."""

    def strip(path):
        text, marks = re.subn(
            rb'"(ProfilerStep|Optimizer\.\w+)#[^"]*"', b'"x"', gzip.decompress(path.read_bytes())
        )
        assert marks > 0
        (tmp_path / "trace.json").write_bytes(text)
        return tmp_path / "trace.json"

    return strip


@pytest.mark.parametrize("annotated", [True, False], ids=["annotated", "stripped"])
@pytest.mark.parametrize("name", ANNOTATED)
def test_steps_end_with_their_last_gpu_work(files_of, stripped, name, annotated):
    for path, truth in files_of(name):
        (rank,) = ranks_of(path if annotated else stripped(path))
        assert ("annotations" in rank["step_method"]) == annotated
        ends = [step["gpu_last_ns"] for step in truth["profiler_steps"]]
        assert lengths(rank["steps"][1:]) == pytest.approx(differences(ends), rel=0.05)
        assert not rank["pauses"] and not any(step["partial"] for step in rank["steps"])


@pytest.mark.parametrize("annotated", [True, False], ids=["annotated", "stripped"])
@pytest.mark.parametrize("name", ["toy-gp100-nosteps", "mlp-2080ti-nosteps"])
def test_steps_are_as_many_as_the_optimizers(files_of, stripped, name, annotated):
    ((path, truth),) = files_of(name)
    (updates,) = truth["optimizer_steps"].values()
    (rank,) = ranks_of(path if annotated else stripped(path))
    assert len(rank["steps"]) == updates["count"]
    usual = statistics.median(differences(updates["start_ns"]))
    assert statistics.median(lengths(rank["steps"])) == pytest.approx(usual, rel=0.05)


@pytest.mark.parametrize("model", ["bert-small", "qwen05b", "owlv2"])
def test_the_timeline_agrees_with_tracelens(files_of, model):
    ((path, truth),) = files_of(f"{model}-h100-inference")
    (step,) = ranks_of(path)[0]["steps"]
    line = step["timeline"]
    # TraceLens begins at the first GPU work, and counts memsets as computation.
    ours = {
        "total_time": step["end_ns"] - step["gpu_start_ns"],
        "computation_time": line["compute_ns"] + line["memset_ns"],
        "exposed_comm_time": line["exposed_communication_ns"],
        "total_comm_time": line["communication_ns"],
        "exposed_memcpy_time": line["copy_ns"] - line["memset_ns"],
        "idle_time": line["idle_ns"] - (step["gpu_start_ns"] - step["start_ns"]),
    }
    assert ours == pytest.approx({key: truth["gpu_timeline_ms"][key] * 1e6 for key in ours}, rel=0.01)


def test_the_breakdown_agrees_with_tensorboard(files_of):
    ((path, truth),) = files_of("resnet50-v100-workers0")
    for step, theirs in zip(ranks_of(path)[0]["steps"], truth["step_breakdown_us"], strict=True):
        line = step["timeline"]
        theirs = theirs | {"idle": sum(theirs[key] for key in ["Runtime", "DataLoader", "CPU Exec", "Other"])}
        ours = {
            "total": step["end_ns"] - step["start_ns"],
            "Kernel": line["compute_ns"] + line["exposed_communication_ns"],
            "Memcpy": line["copy_ns"] - line["memset_ns"],
            "Memset": line["memset_ns"],
            "idle": line["idle_ns"],
        }
        assert ours == pytest.approx({key: theirs[key] * 1e3 for key in ours}, rel=0.01)
        # TensorBoard also blames the loader for gaps between kernels that were queued before it ran.
        assert line["idle_loading_ns"] == pytest.approx(theirs["DataLoader"] * 1e3, rel=0.02)


@pytest.mark.parametrize("name", ["nsys-h100-fsdp-a", "nsys-h100-fsdp-b"])
def test_a_slice_of_one_pass_has_a_timeline_and_no_steps(files_of, name):
    ((path, truth),) = files_of(name)
    ranks = ranks_of(path)
    assert [rank["steps"] for rank in ranks] == [[], []]
    assert all(rank["step_method"].startswith("cannot tell") for rank in ranks)
    exposed_ns = sum(rank["whole_trace"]["timeline"]["exposed_communication_ns"] for rank in ranks)
    assert exposed_ns == pytest.approx(truth["exposed_comm_ms"] * 1e6, rel=0.01)

"""PyTorch's marks: in real PyTorch, and in a pretend one beside other tools and with another ABI."""

import collections
import json
import sys
from pathlib import Path

import pytest
from support.paths import A100, NULLGPU, PYTHON, SHIM
from support.shim_runs import PROGRAMS, assert_same, run, run_both_ways

TOOL = PROGRAMS / "libtorch_tool.so"
# The second pass ends in an exception.
BACKWARD = ["Engine::execute", "/backward"] * 2
EVERY_MARK = [
    *["enumerate(DataLoader)#Loader.__next__", "/data_loader", *BACKWARD],
    *["Optimizer.step#Outer.step", "Optimizer.step#Inner.step", "/optimizer", "/optimizer"],
]


def loop(variant="torch", scope="LOCAL", uses_cuda=True):
    plugin = f"ctypes.CDLL('{PROGRAMS}/lib{variant}_loop.so', ctypes.RTLD_{scope})"
    return [sys.executable, "-c", f"import ctypes; {plugin}.train({uses_cuda})"]


def marks(result):
    return [
        f"/{mark['kind']}" if mark.get("ends") else mark["name"] for mark in result.trace.all("annotation")
    ]


@pytest.mark.parametrize("scope", ["LOCAL", "GLOBAL"])
def test_each_mark_starts_and_ends_once(tmp_path, scope):
    result = run_both_ways(tmp_path, loop(scope=scope))
    assert marks(result) == EVERY_MARK
    assert {mark["dev"] for mark in result.trace.all("annotation")} == {-1}


def test_the_switch_turns_them_off(tmp_path):
    result = run_both_ways(tmp_path, loop(), FASTMON_FRAMEWORK="off")
    assert (marks(result), result.warnings) == ([], [])


def test_a_process_without_cuda_leaves_no_trace(tmp_path):
    assert run_both_ways(tmp_path, loop(uses_cuda=False)).traces == []


def test_a_handle_of_another_type_is_left_alone(tmp_path):
    assert marks(run_both_ways(tmp_path, loop("other_torch"))) == BACKWARD


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("order", "scope", "expected"),
    [
        pytest.param([SHIM, TOOL], "LOCAL", EVERY_MARK, id="behind, private"),
        pytest.param([SHIM, TOOL], "GLOBAL", EVERY_MARK, id="behind, global"),
        pytest.param([TOOL, SHIM], "LOCAL", [], id="ahead, private"),
        pytest.param([TOOL, SHIM], "GLOBAL", BACKWARD, id="ahead, global"),
    ],
)
def test_another_tool_hears_all_that_it_would_alone(tmp_path, order, scope, expected):
    alone = run(tmp_path, loop(scope=scope), LD_PRELOAD=TOOL)
    assert (alone.code, "tool _ZN" in alone.output) == (0, True)
    result = run(tmp_path, loop(scope=scope), LD_PRELOAD=":".join(map(str, order)))
    assert_same(result, alone)
    assert marks(result) == expected


@pytest.mark.pytorch
def test_real_marks_enclose_their_work_and_the_jobs_profile_is_unchanged(tmp_path):
    command = [NULLGPU, A100, PYTHON, Path(__file__).parent / "programs/torch_marked.py"]
    plain = run(tmp_path, command, shim=False)
    result = run(tmp_path, command, FASTMON_DETAIL="full")
    assert result.code == 0, result.errors
    truth = json.loads(result.output)
    assert truth == json.loads(plain.output)
    assert (truth["profiled"]["the job's own"], truth["profiled"]["Optimizer.step#Descent.step"]) == (3, 3)

    spans, enclosing, started = [], [], collections.Counter()
    for record in result.trace.records:
        if record["e"] == "tensor" and record["n"] in truth["sizes"].values():
            enclosing.append(" ".join(kind for kind, _ in spans) or "outside")
        elif record["e"] == "annotation" and record.get("ends"):
            assert spans.pop() == (record["kind"], record.get("th"))
        elif record["e"] == "annotation":
            spans.append((record["kind"], record.get("th")))
            started[record["name"]] += 1
    assert (enclosing, spans) == (truth["happened"], [])
    # Two epochs of three batches, and a fetch that ends each.
    assert started == {
        "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__": 8,
        "Engine::execute": 6,
        "Optimizer.step#Descent.step": 6,
    }

"""What small programs do is what their traces say."""

import re
import subprocess
import sys

import pytest
from support.paths import ROOT, SHIM
from support.shim_runs import PROGRAMS, run, run_unharmed

MIB = 2**20


def assert_precedes_its_launch(trace, record):
    later = trace.records[trace.records.index(record) :]
    assert any(other["e"] == "launch" and other.get("call") == record["call"] for other in later), record


def test_every_gemm_that_cublas_exports_is_wrapped():
    def gemms_of(library):
        symbols = subprocess.run(
            ["nm", "-D", "--defined-only", library], capture_output=True, text=True, check=True
        )
        return set(re.findall(r"\bcublas(?:[SDCZH]g|G)emm\w*", symbols.stdout))

    without_handle = {f"cublas{letter}gemm" for letter in "SDCZ"}
    assert gemms_of(ROOT / "build/lib/nullgpu/libcublas.so.13") - without_handle == gemms_of(SHIM)


def test_each_gemm_counts_once_with_its_shape_and_precision(tmp_path):
    trace = run_unharmed(tmp_path, "gemms").trace
    seen = [
        (g["m"], g["n"], g["k"], g.get("batch", 1), g["type"], g.get("ta", False)) for g in trace.all("gemm")
    ]
    assert seen == [
        (1, 16, 32, 1, "fp32", True),
        (2, 16, 32, 1, "fp64", False),
        (3, 16, 32, 1, "bf16", False),
        (4, 16, 32, 7, "tf32", False),
        (5, 16, 32, 9, "fp32", False),
        (6, 16, 32, 2, "fp32", False),
        (7, 16, 32, 3, "fp32", False),
        (8, 16, 64, 1, "fp32", False),
        (9, 16, 32, 1, "tf32", True),
        (10, 16, 32, 5, "fp16", False),
        (11, 16, 32, 5, "fp16", True),
    ]
    for gemm in trace.all("gemm"):
        assert_precedes_its_launch(trace, gemm)
    assert not trace.all("operands")


def test_tf32_can_be_overridden(tmp_path):
    trace = run_unharmed(tmp_path, "gemms", NVIDIA_TF32_OVERRIDE=0).trace
    assert "tf32" not in {gemm["type"] for gemm in trace.all("gemm")}


def test_device_memory_and_copies(tmp_path):
    trace = run_unharmed(tmp_path, "memory").trace
    changes = [(m["n"], "failed" in m, "pooled" in m) for m in trace.all("memory")]
    taken = [2 * MIB, 4 * MIB, -64 * MIB, -2 * MIB, -4 * MIB]
    assert changes[-8:] == [(2**40, True, False), (3000, False, True), (-3000, False, True)] + [
        (size, False, False) for size in taken
    ]
    transfers = [(t["kind"], t.get("dir"), t["n"], "from" in t, "to" in t) for t in trace.all("launch")]
    assert transfers == [
        ("copy", "h2d", 100, False, True),
        ("copy", "d2h", 50, True, False),
        ("memset", None, 40, False, True),
    ]


@pytest.mark.parametrize(
    "quirks",
    [
        "kernel_record_bytes=200",
        "kernel_record_bytes=256,unknown_record_every=2",
        "null_symbol_every=1",
        "garbage_symbol_every=1",
        f"first_correlation_id={2**32 - 5}",
    ],
)
def test_every_form_of_launch_has_its_operands_and_time(tmp_path, quirks):
    trace = run_unharmed(tmp_path, "launch_forms", NULLGPU_QUIRKS=quirks).trace
    launches = trace.launches("touch")
    assert [launch["n"] for launch in launches] == [1, 2, 3, 4]
    first, second = (int(memory["at"], 16) for memory in trace.all("memory")[-2:])
    assert [record["tensors"] for record in trace.all("operands")] == [
        [[f"{second + 256:x}"], [f"{first:x}"]]
    ] * 4
    times = {time.get("id"): time for time in trace.all("gpu")}
    for launch in launches:
        time = times[launch.get("id")]
        assert (time["k"], time["s"]) == (launch["k"], launch["s"])
        assert time["t"] >= launch["t"]
        assert trace.records.index(time) > trace.records.index(launch)


def test_records_that_cupti_drops_are_counted(tmp_path):
    result = run_unharmed(tmp_path, "launches", 99, NULLGPU_QUIRKS="drop_record_every=10")
    assert result.trace.all("dropped")[-1]["gpu"] == 100 - len(result.trace.all("gpu")) == 10
    assert len(result.warnings) == 1


def test_kernel_arguments_can_be_left_alone(tmp_path):
    trace = run_unharmed(tmp_path, "launches", 3, FASTMON_KERNEL_ARGUMENTS=0).trace
    assert (len(trace.launches("touch")), trace.all("operands")) == (3, [])
    assert trace.notices() == ["no_kernel_arguments"]


def test_captured_launches_and_replays_name_their_graph(tmp_path):
    trace = run_unharmed(tmp_path, "graph").trace
    assert {launch["n"]: launch.get("graph") for launch in trace.launches("touch")} == {
        1: 1,
        2: 1,
        3: None,
        4: None,
    }
    replays = [launch for launch in trace.all("launch") if launch.get("kind") == "graph"]
    assert [replay["graph"] for replay in replays] == [1, 1]
    for replay in replays:
        assert sum(time["id"] == replay["id"] for time in trace.all("gpu")) == 2


@pytest.mark.parametrize("nonblocking", [0, 1])
def test_communicators_match_across_ranks(tmp_path, nonblocking):
    members = {}
    for trace in run_unharmed(tmp_path, "collectives", nonblocking).traces:
        rank = trace.all("communicator")[0]["rank"]
        for group in trace.all("communicator"):
            members.setdefault(group["hash"], {})[group["rank"]] = rank
        *reductions, broadcast, send, receive = trace.all("collective")
        assert [(r["kind"], r["type"], r["count"]) for r in reductions] == [
            ("all_reduce", "bf16", count) for count in ([100, 101, 102] if rank < 3 else [100, 101])
        ]
        assert (broadcast["kind"], broadcast["peer"], broadcast["count"]) == ("broadcast", 2, 7)
        assert (send["peer"], receive["peer"], send["call"]) == (
            (rank + 1) % 4,
            (rank + 3) % 4,
            receive["call"],
        )
        for collective in trace.all("collective"):
            assert_precedes_its_launch(trace, collective)
    groups = sorted([group[place] for place in range(len(group))] for group in members.values())
    assert groups == [[0, 1, 2, 3], [2, 0], [2, 0], [2, 1, 0], [3, 1], [3, 1]]


def test_collectives_that_take_a_configuration(tmp_path):
    program = f"""
import ctypes
ctypes.CDLL("{PROGRAMS}/libpretend_nccl.so", ctypes.RTLD_GLOBAL)
ctypes.CDLL(None).ncclReduceConfig(*map(ctypes.c_long, [16, 32, 100, 7, 0, 3, 64, 0, 128]))
"""
    result = run(tmp_path, [sys.executable, "-c", program])
    assert result.output == "16 32 100 7 0 3 64 0 128\n"
    (seen,) = result.trace.all("collective")
    assert (seen["kind"], seen["type"], seen["count"], seen["peer"]) == ("reduce", "fp32", 100, 3)

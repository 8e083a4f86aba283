"""What NVIDIA's libraries do that a profiler can trip over, and the tests that show the shim does not."""

import re
import sys
from pathlib import Path

import pytest
from support.paths import ROOT
from support.shim_runs import PROGRAMS, once_recorded, run_both_ways, run_unharmed

DESCRIPTORS = Path(__file__).parent / "programs/descriptors.py"

CHECKLIST = {
    "Sonames, symbol versions, RTLD_LOCAL, two cuBLAS majors, dependencies found only by RUNPATH": [
        "test_each_caller_reaches_its_own_cublas",
        "test_a_library_that_takes_an_unloaded_ones_place_reaches_its_own_cublas",
    ],
    "cuGetProcAddress; static and hidden libraries; dlsym on a handle": [
        "test_a_cukernel_launched_through_cugetprocaddress",
        "test_static_and_looked_up_libraries_work_as_without_the_shim",
        "test_each_handle_leads_to_its_own_library",
    ],
    "Injection once inside cuInit, where CUDA cannot be called": ["test_threads_that_start_cuda_together"],
    "No CUPTI, missing symbols, errors 15, 39 and 999; a second client with its own buffers and clock": [
        "test_without_cupti_the_wrappers_still_record",
        "test_each_session_is_whole_and_timing_resumes_after_it",
    ],
    "Callbacks for enabled ids, _ptsz and Ex variants, ids that are shared or wrap, dead parameters": [
        "test_a_subscriber_gets_just_its_callbacks_and_leaves_no_gap",
        "test_every_form_of_launch_has_its_operands_and_time",
        "test_a_cukernel_launched_through_cugetprocaddress",
    ],
    "Null or wild symbol names, `extra` launches, CUkernel handles, guard pages after arguments": [
        "test_every_form_of_launch_has_its_operands_and_time",
        "test_a_cukernel_launched_through_cugetprocaddress",
    ],
    "Failed allocations, reused addresses, pools, release before unmap, spanning unmaps, caching": [
        "test_device_memory_and_copies",
        "test_threads_that_come_and_go_keep_their_order",
        "test_a_gap_costs_no_step_and_makes_no_wrong_figure",
    ],
    "Kernel records of any size, unknown kinds, late and shuffled delivery from another thread": [
        "test_every_form_of_launch_has_its_operands_and_time",
        "test_buffers_that_come_back_on_cuptis_thread_lose_nothing",
    ],
    "Withheld buffers, zero times, drop counts that reset, a lock held during buffer callbacks": [
        "test_unfinished_work_gets_no_time_and_does_not_hold_up_the_exit",
        "test_records_that_cupti_drops_are_counted",
        "test_buffers_that_come_back_on_cuptis_thread_lose_nothing",
    ],
    "Flushes that hang after a fork; _exit, SIGTERM and SIGKILL": [
        "test_children_forked_after_cuda_stay_silent",
        "test_a_killed_job_leaves_what_it_did",
    ],
    "Capture without execution, cloned nodes, replays under one id and without library calls": [
        "test_captured_launches_and_replays_name_their_graph",
        "test_a_captured_matmul_counts_once_for_each_replay",
    ],
    "Nested GEMMs and broadcasts; none, one or several kernels for a call; backward threads": [
        "test_each_gemm_counts_once_with_its_shape_and_precision",
        "test_communicators_match_across_ranks",
        "test_a_call_has_any_number_of_kernels",
    ],
    "cuBLASLt's exact-size getters, descriptors on the stack or changed, math modes, the log's echo": [
        "test_nvidias_own_cublaslt_descriptors",
        "test_each_gemm_counts_once_with_its_shape_and_precision",
        "test_static_and_looked_up_libraries_work_as_without_the_shim",
    ],
    "cuDNN's reused addresses, early destruction, heuristics, both kinds of attention, graphless plans": [
        "test_nvidias_own_cudnn_descriptors",
        "test_cudnn_plans_from_heuristics_and_from_json",
        "test_attention_has_its_shape_and_mask_in_both_directions",
    ],
    "NCCL's groups, status 7 with helper threads, one-rank shortcuts, misleading kernel names": [
        "test_communicators_match_across_ranks",
        "test_collectives_of_one_rank",
    ],
    "Each plugin interface, events after the launch, counts in bytes, late events, unloading": [
        "test_each_version_of_the_plugin_gives_collectives_ahead_of_their_kernels",
        "test_static_and_looked_up_libraries_work_as_without_the_shim",
        "test_the_shim_outlives_its_dlclose",
    ],
    "GEMM and attention kernels with no library call": [
        "test_a_matmul_without_a_library_makes_mfu_a_lower_bound",
        "test_attention_has_its_shape_and_mask_in_both_directions",
    ],
    "A CUPTI that stops, gives zero times, loses its buffer or has the faults of its release": [
        "test_steps_are_counted_after_cupti_has_stopped",
        "test_steps_with_zero_times_are_timed_on_the_host",
        "test_a_fault_names_its_kernel_or_the_candidates",
        "test_timing_is_sampled_only_where_the_release_bears_it",
    ],
}


def test_the_checklist_names_tests_that_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = {name for names in CHECKLIST.values() for name in names}
    assert named - set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE)) == set()


def test_a_cukernel_launched_through_cugetprocaddress(tmp_path):
    trace = run_unharmed(tmp_path, "launches_indirectly").trace
    (launch,), (time,), (operands,) = trace.launches("indirect"), trace.all("gpu"), trace.all("operands")
    assert (time["id"], time["s"]) == (launch["id"], launch["s"])
    assert operands["tensors"] == [[trace.all("memory")[-2]["at"]]]


@pytest.mark.parametrize(
    ("build", "plugin"), [("dlsym", 5), ("static", 2), ("static", 3), ("static", 4), ("static", 5)]
)
def test_static_and_looked_up_libraries_work_as_without_the_shim(tmp_path, build, plugin):
    trainer = ROOT / f"build/tests/closed_source/trainer_{build}"
    variables = {"LD_LIBRARY_PATH": ROOT / "build/lib/nullgpu", "TMPDIR": tmp_path, "HOME": tmp_path}
    variables |= {"FASTMON_CUBLAS_LOG": 1, "NULLGPU_QUIRKS": f"nccl_plugin_version={plugin}"}
    # The ranks print in any order.
    command = ["bash", "-c", 'set -o pipefail; "$0" ranks=2 | sort', trainer]
    traces = run_both_ways(tmp_path, command, **variables).traces
    assert [bool(trace.all("gemm") and trace.all("collective")) for trace in traces] == [True, True]


def test_threads_that_start_cuda_together(tmp_path):
    result = run_unharmed(tmp_path, "starts_on_many_threads")
    assert sorted(time.get("dev", 0) for time in result.trace.all("gpu")) == list(range(8))
    assert result.warnings == []


def test_buffers_that_come_back_on_cuptis_thread_lose_nothing(tmp_path):
    count = 12_000
    pause = once_recorded(tmp_path, "gpu", count)  # An exit does not wait long for a sanitized writer.
    trace = run_unharmed(tmp_path, "pauses", count - 1, pauses=[pause], FASTMON_DETAIL="full").trace
    timed, launched = ([record["id"] for record in trace.all(kind)[:count]] for kind in ("gpu", "launch"))
    assert sorted(timed) == launched


def test_unfinished_work_gets_no_time_and_does_not_hold_up_the_exit(tmp_path):
    trace = run_unharmed(tmp_path, "leaves_work_unfinished").trace
    (time,), (first, _) = trace.all("gpu"), trace.all("launch")
    assert time["id"] == first["id"]


def test_a_captured_matmul_counts_once_for_each_replay(tmp_path):
    (rank,) = run_unharmed(tmp_path, "replays_a_matmul", 6).report["ranks"]
    assert rank["whole_trace"]["flops"]["gemm"] == 6 * 2 * 64 * 128 * 256


def test_a_call_has_any_number_of_kernels(tmp_path):
    trace = run_unharmed(tmp_path, "multiplies_in_any_number_of_kernels").trace
    calls = [launch["call"] for launch in trace.all("launch")]
    seen = [(gemm["k"], calls.count(gemm["call"]), gemm.get("ph")) for gemm in trace.all("gemm")]
    assert seen == [(8, 1, None), (2**16, 2, "bwd")]


def describe(folder, kind, *libraries):
    result = run_both_ways(folder, [sys.executable, DESCRIPTORS, kind, *libraries])
    assert {line.split()[1] for line in result.output.splitlines()} <= {"0", "True"}, result.output
    return [(gemm["m"], gemm["n"], gemm["k"], gemm.get("batch", 1)) for gemm in result.trace.all("gemm")]


def nvidias_own(name):
    library = next(ROOT.glob(f".venv/lib/python*/site-packages/nvidia/*/lib/{name}"), None)
    if library is None:
        pytest.skip(f"NVIDIA's {name} is not installed")
    return PROGRAMS / "libpretend_device_calls.so", library


@pytest.mark.unsanitized
def test_nvidias_own_cublaslt_descriptors(tmp_path):
    assert describe(tmp_path, "cublas", *nvidias_own("libcublasLt.so.13")) == [(8, 16, 32, 1), (8, 16, 64, 5)]


@pytest.mark.unsanitized
def test_nvidias_own_cudnn_descriptors(tmp_path):
    assert describe(tmp_path, "cudnn", *nvidias_own("libcudnn.so.9")) == [(16, 8, 32, 2)]


def test_cudnn_plans_from_heuristics_and_from_json(tmp_path):
    libraries = [
        ROOT / "build/lib/nullgpu" / name for name in ("libcuda.so.1", "libcupti.so.13", "libcudnn.so.9")
    ]
    assert describe(tmp_path, "null_cudnn", *libraries) == [(16, 8, 32, 2)]


def test_collectives_of_one_rank(tmp_path):
    trace = run_unharmed(tmp_path, "communicates_alone").trace
    assert [call["count"] for call in trace.all("collective")] == [10, 10, 0]
    assert [launch["kind"] for launch in trace.all("launch")] == ["copy"]


def test_a_matmul_without_a_library_makes_mfu_a_lower_bound(tmp_path):
    report = run_unharmed(tmp_path, "multiplies_without_a_library").report
    assert report["summary"]["caveats"]["mfu"]["certainty"] == "lower_bound"

"""The shim never harms the job, and says in one line what it loses."""

import fcntl
import os
import re
import signal
import subprocess
import sys

import pytest
from support.paths import SHIM
from support.shim_runs import PROGRAMS, SCENARIO, environment, once_recorded, run, run_both_ways, run_unharmed


@pytest.mark.parametrize("command", [["sh", "-c", "echo done | cat"], [SCENARIO, "only_initialises"]])
def test_a_process_that_does_not_use_cuda_leaves_nothing(tmp_path, command):
    result = run(tmp_path, command, FASTMON_CUPTI="/absent", FASTMON_LOG_INTERVAL="often")
    assert (result.code, result.output, result.errors) == (0, "done\n", "")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.unsanitized
def test_children_forked_after_cuda_stay_silent(tmp_path):
    result = run_unharmed(tmp_path, "forks")
    assert len(result.trace.launches("touch")) == 20
    assert len(result.trace.all("end")) == 1


@pytest.mark.unsanitized
def test_children_forked_while_other_threads_work(tmp_path):
    assert len(run_unharmed(tmp_path, "forks_while_busy").trace.all("end")) == 1


def test_exec_starts_afresh_and_inherits_no_descriptor(tmp_path):
    result = run_unharmed(tmp_path, "execs", pauses=[once_recorded(tmp_path, "launch")])
    assert "inherited" not in result.output
    assert [len(trace.all("launch")) for trace in result.traces] == [1, 1]


def test_children_forked_before_cuda_are_one_run(tmp_path):
    first, second = run_unharmed(tmp_path, "forks_before_cuda").traces
    assert first.header["run"] == second.header["run"]
    assert len(first.all("launch")) == len(second.all("launch")) == 1


def test_threads_that_come_and_go_keep_their_order(tmp_path):
    trace = run_unharmed(tmp_path, "threads_come_and_go").trace
    dropped = sum(record["host"] for record in trace.all("dropped")[-1:])
    assert len(trace.all("launch")) + len(trace.all("memory")) + dropped >= 3 * 800
    live = set()
    for change in [] if dropped else trace.all("memory"):
        assert (change["at"] in live) == (change["n"] < 0)
        live ^= {change["at"]}


@pytest.mark.parametrize(
    "scenario",
    [
        "calls_during_exit",
        "exits_while_busy",
        "exits_from_a_handler",
        "handles_signals",
        "keeps_its_handlers",
        "keeps_errno",
        pytest.param("has_a_small_stack", marks=pytest.mark.unsanitized),
        "changes_its_surroundings",
    ],
)
def test_the_job_goes_as_without_the_shim(tmp_path, scenario):
    result = run_unharmed(tmp_path, scenario)
    assert result.warnings == []
    assert result.trace.all("launch") and result.trace.all("end")


@pytest.mark.parametrize("number", [0, signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
def test_a_killed_job_leaves_what_it_did(tmp_path, number):
    pauses = [once_recorded(tmp_path, "gpu")]
    result = run_unharmed(tmp_path, "dies", int(number), pauses=pauses, code=-number or 7)
    assert len(result.trace.all("launch")) == 1
    assert not result.trace.all("end")


@pytest.mark.unsanitized
@pytest.mark.parametrize("megabytes", [2, 18, 22, 26, 34, 50])
def test_a_job_that_leaves_the_shim_no_memory(tmp_path, megabytes):
    result = run_unharmed(tmp_path, "lacks_memory", megabytes)
    assert len(result.warnings) == 1 or any(trace.all("end") for trace in result.traces)


def test_a_library_that_takes_an_unloaded_ones_place_reaches_its_own_cublas(tmp_path):
    program = f"""
import ctypes, _ctypes
for major in 12, 13, 12:
    plugin = ctypes.CDLL(f"{PROGRAMS}/libplugin{{major}}.so")
    print(plugin.major_reached())
    _ctypes.dlclose(plugin._handle)
    print("libplugin" in open("/proc/self/maps").read())
"""
    result = run_both_ways(tmp_path, [sys.executable, "-c", program])
    assert result.output.split() == ["12", "False", "13", "False", "12", "False"]
    assert len(result.trace.all("gemm")) == 3


@pytest.mark.unsanitized
def test_the_shim_outlives_its_dlclose(tmp_path):
    result = run(tmp_path, [SCENARIO, "unloads_the_shim"], shim=False, CUDA_INJECTION64_PATH=SHIM)
    assert (result.code, result.output, len(result.warnings)) == (0, "done\n", 1)


@pytest.mark.parametrize("on_purpose", [0, 1])
def test_lines_follow_a_redirected_stderr_but_not_a_reused_number(tmp_path, on_purpose):
    run_unharmed(tmp_path, "replaces_stderr", on_purpose, FASTMON_LOG_LEVEL="debug")
    assert bool((tmp_path / "own-file").read_text()) == on_purpose


def test_a_closed_stderr(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    variables = environment(FASTMON_LOG_LEVEL="debug")
    assert subprocess.run([SCENARIO, "launches"], cwd=tmp_path, env=variables, stderr=writer).returncode == 0
    os.close(writer)


@pytest.mark.unsanitized
def test_the_jobs_thread_allocates_nothing_for_its_events(tmp_path):
    command = [SCENARIO, "counts_allocations", 5000]
    options = {"also_preload": PROGRAMS / "libcount_allocations.so", "NULLGPU_INSTANT": 1}
    plain, watched = (
        int(run(tmp_path, command, shim, **options).output.split()[0]) for shim in (False, True)
    )
    for_cupti_buffers = 50  # Two for each, and each flush starts another. The events are 20,000.
    assert watched <= plain + for_cupti_buffers


@pytest.mark.unsanitized
def test_a_stuck_writer_costs_records_and_never_blocks_the_job(tmp_path):
    launches = 300_000
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    variables = environment(FASTMON_LOG_LEVEL="debug", FASTMON_DETAIL="full", NULLGPU_INSTANT=1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    with subprocess.Popen(
        [SCENARIO, "pauses", str(launches - 2)], cwd=tmp_path, env=variables, **pipes
    ) as job:
        os.close(writer)
        assert job.stdout.readline() == b"waiting\n"
        with open(reader) as errors:
            job.stdin.close()
            assert errors.read().count("dropping records") == 1
    assert job.returncode == 0
    (path,) = tmp_path.rglob("*.jsonl")
    text = path.read_text()
    dropped = int(re.findall(r'"dropped","host":(\d+)', text)[-1])
    assert dropped > 0
    assert dropped + text.count('"e":"launch"') + text.count('"e":"sync"') == launches + 1


@pytest.mark.parametrize(
    ("variables", "code", "remedy"),
    [
        ({"FASTMON_CUPTI": "/absent/libcupti.so"}, "no_cupti", "FASTMON_CUPTI"),
        ({"FASTMON_CUPTI": PROGRAMS / "libplugin13.so"}, "no_cupti", "FASTMON_CUPTI"),
        ({"NULLGPU_QUIRKS": "subscribe_error=15"}, "no_cupti", "FASTMON_CUPTI"),
        ({"NULLGPU_QUIRKS": "subscribe_error=999"}, "no_cupti", "FASTMON_CUPTI"),
        ({"NULLGPU_QUIRKS": "subscribe_error=39"}, "other_profiler", "run without it"),
        ({"CUDA_INJECTION64_PATH": PROGRAMS / "libplugin13.so"}, "other_profiler", "run without it"),
    ],
)
def test_without_cupti_the_wrappers_still_record(tmp_path, variables, code, remedy):
    result = run_unharmed(tmp_path, "launches", 3, **variables)
    (warning,) = result.warnings
    assert remedy in warning
    assert result.trace.notices() == [code]
    assert (len(result.trace.all("gemm")), len(result.trace.all("launch"))) == (1, 0)


@pytest.mark.parametrize("first_scope", [os.RTLD_LOCAL, os.RTLD_GLOBAL])
def test_each_caller_reaches_its_own_cublas(tmp_path, first_scope):
    program = f"""
import ctypes, _ctypes
for _ in range(2):
    old = ctypes.CDLL("{PROGRAMS}/libplugin12.so", {first_scope})
    new = ctypes.CDLL("{PROGRAMS}/libplugin13.so")
    print(old.major_reached(), new.major_reached())
    _ctypes.dlclose(new._handle)
    _ctypes.dlclose(old._handle)
"""
    result = run(tmp_path, [sys.executable, "-c", program])
    assert result.output == "12 13\n12 13\n"
    assert len(result.trace.all("gemm")) == 4

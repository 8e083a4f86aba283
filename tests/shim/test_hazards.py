"""The shim never harms the job, and says in one line what it loses."""

import fcntl
import os
import re
import shutil
import signal
import stat
import subprocess
import sys

import pytest
from support.paths import SHIM
from support.shim_runs import (
    PROGRAMS,
    SCENARIO,
    environment,
    finish,
    run,
    run_unharmed,
    start,
    traces_in,
    wait_until,
)


def binutil(*command):
    return subprocess.run([*command, SHIM], capture_output=True, text=True, check=True).stdout


def start_paused(folder, scenario, **variables):
    process = start(folder, [SCENARIO, scenario], **variables)
    assert process.stdout.readline() == "waiting\n"
    wait_until(lambda: any(trace.all("launch") for trace in traces_in(folder)))
    return process


def test_needs_only_the_c_library_and_exports_only_wrappers():
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", binutil("readelf", "--dynamic"))
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libdl", "libpthread"}
    wrapper = re.compile(
        r"InitializeInjection|dlsym|cublas\w*([gG]emm|Matmul)\w*|cupti\w+|cudnn\w+|nccl\w+|_ZN3c1027report\w+"
    )
    exported = binutil("nm", "--dynamic", "--defined-only", "--format=just-symbols").split()
    assert [name for name in exported if not wrapper.fullmatch(name)] == []
    assert not {"socket", "connect"} & set(re.findall(r" U (\w+)", binutil("nm", "--dynamic")))


@pytest.mark.parametrize("command", [["sh", "-c", "echo done | cat"], [SCENARIO, "only_initialises"]])
def test_a_process_that_does_not_use_cuda_leaves_nothing(tmp_path, command):
    result = run(tmp_path, command, FASTMON_CUPTI="/absent", FASTMON_LOG_INTERVAL="often")
    assert (result.code, result.output, result.errors) == (0, "done\n", "")
    assert list(tmp_path.iterdir()) == []


def test_the_trace_is_json_for_jq_and_holds_no_secret(tmp_path):
    trace = run_unharmed(tmp_path, "launches", 3, API_TOKEN="hunter2").trace
    kinds = subprocess.run(
        ["jq", "-r", ".e", trace.path], capture_output=True, text=True, check=True
    ).stdout.split()
    assert (kinds[0], kinds[-1], kinds.count("launch")) == ("header", "end", 4)
    assert not re.search(f"hunter2|5ec2e75ec2e7|{0x5EC2E75EC2E7}|launches", trace.path.read_text())
    assert not any(path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH) for path in tmp_path.rglob("*"))


def test_children_forked_after_cuda_stay_silent(tmp_path):
    result = run_unharmed(tmp_path, "forks")
    assert len(result.trace.launches("touch")) == 20
    assert len(result.trace.all("end")) == 1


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


@pytest.mark.parametrize("scenario", ["calls_during_exit", "handles_signals", "keeps_errno"])
def test_the_job_goes_as_without_the_shim(tmp_path, scenario):
    result = run_unharmed(tmp_path, scenario)
    assert result.warnings == []
    assert result.trace.records[-1]["e"] == "end"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_leaves_what_it_did(tmp_path, number):
    process = start_paused(tmp_path, "pauses")
    wait_until(lambda: traces_in(tmp_path)[0].all("gpu"))
    process.send_signal(number)
    process.wait()
    result = finish(tmp_path, process)
    assert result.code == -number
    assert not result.trace.all("end")


def test_the_jobs_own_files_survive_closed_descriptors(tmp_path):
    process = start_paused(tmp_path, "closes_descriptors")
    print(file=process.stdin, flush=True)
    wait_until(lambda: len(traces_in(tmp_path)[0].all("launch")) == 2)
    assert "own file holds 0 bytes" in finish(tmp_path, process).output


def test_a_deleted_folder(tmp_path):
    process = start_paused(tmp_path, "pauses")
    shutil.rmtree(tmp_path / "fastmon-traces")
    result = finish(tmp_path, process)
    (warning,) = result.warnings
    assert result.code == 0
    assert "No such file" in warning


def test_a_full_disk(tmp_path):
    (warning,) = run_unharmed(tmp_path, "fills_disk").warnings
    assert "the trace ends here" in warning


def test_an_unwritable_folder(tmp_path):
    (tmp_path / "file").touch()
    (warning,) = run_unharmed(tmp_path, "launches", FASTMON_DIR="file/traces").warnings
    assert re.search("cannot write to .*file/traces .* no trace; set FASTMON_DIR", warning)


def test_a_closed_stderr(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    variables = {"LD_PRELOAD": str(SHIM), "FASTMON_LOG_LEVEL": "debug"}
    assert subprocess.run([SCENARIO, "launches"], cwd=tmp_path, env=variables, stderr=writer).returncode == 0
    os.close(writer)


def test_the_jobs_thread_allocates_nothing_for_its_events(tmp_path):
    command = [SCENARIO, "counts_allocations", 5000]
    plain, watched = (
        int(run(tmp_path, command, shim, NULLGPU_INSTANT=1).output.split()[0]) for shim in (False, True)
    )
    cupti_buffers = 10
    assert watched <= plain + cupti_buffers


def test_a_stuck_writer_costs_records_and_never_blocks_the_job(tmp_path):
    launches = 600_000
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    variables = environment(FASTMON_LOG_LEVEL="debug", NULLGPU_INSTANT=1)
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


def test_the_trace_stops_at_its_budget(tmp_path):
    result = run_unharmed(tmp_path, "launches", 20_000, FASTMON_DISK_BUDGET_MB=0.5, NULLGPU_INSTANT=1)
    assert 2**19 <= result.trace.path.stat().st_size < 2**19 + 1000
    assert result.trace.notices() == ["disk_budget"]
    assert result.trace.records[-1]["e"] == "end"
    assert len(result.warnings) == 1


@pytest.mark.parametrize(
    ("variables", "code", "remedy"),
    [
        ({"FASTMON_CUPTI": "/absent/libcupti.so"}, "no_cupti", "FASTMON_CUPTI"),
        ({"NULLGPU_QUIRKS": "subscribe_error=15"}, "no_cupti", "FASTMON_CUPTI"),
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


@pytest.mark.parametrize(("first", "code"), [(0, "gave_way"), (1, "other_profiler")])
def test_the_jobs_own_profiler_comes_first(tmp_path, first, code):
    result = run_unharmed(tmp_path, "profiles_itself", first)
    assert "own profiler had 10 callbacks" in result.output
    assert result.trace.notices() == [code]
    assert len(result.trace.all("gemm")) == len(result.warnings) == 1


@pytest.mark.parametrize("first_scope", [os.RTLD_LOCAL, os.RTLD_GLOBAL])
def test_each_caller_reaches_its_own_cublas(tmp_path, first_scope):
    program = f"""
import ctypes, _ctypes
print(ctypes.CDLL(None).cublasDgemm_v2(*[0] * 14))
for _ in range(2):
    old = ctypes.CDLL("{PROGRAMS}/libplugin12.so", {first_scope})
    new = ctypes.CDLL("{PROGRAMS}/libplugin13.so")
    print(old.major_reached(), new.major_reached())
    _ctypes.dlclose(new._handle)
    _ctypes.dlclose(old._handle)
"""
    result = run(tmp_path, [sys.executable, "-c", program])
    not_initialised = 1
    assert result.output == f"{not_initialised}\n12 13\n12 13\n"
    assert len(result.trace.all("gemm")) == 4

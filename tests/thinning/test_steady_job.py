"""The thinned trace of a job that runs on, is killed, or fills its budget."""

import fcntl
import json
import os
import resource
import struct
import subprocess
import termios

from support.shim_runs import stopped, wait_until
from thinning.steady_runs import flops_in, gemm_flops, report_of, steady_job, total_flops


def steps_in(path):
    return report_of(path)["ranks"][0]["steps"]


def test_a_killed_job_has_every_step_and_the_one_in_progress_at_a_kilobyte_each(tmp_path):
    with steady_job(tmp_path) as job:
        job.order("steps", 20)
        wait_until(lambda: flops_in(tmp_path) == total_flops(20))
        before = job.trace.stat().st_size
        job.order("steps", 500)
        job.order("begin", 1)
        wait_until(lambda: flops_in(tmp_path) == total_flops(520) + gemm_flops(520) // 3)
    assert job.trace.stat().st_size - before <= 500 * 1000
    report = report_of(tmp_path)
    assert [step["flops"]["gemm"] for step in report["ranks"][0]["steps"]] == list(
        map(gemm_flops, range(520))
    )
    assert report["ranks"][0]["memory"]["peak_allocated_bytes"] == 4 << 20
    assert "cut_off" in [warning["code"] for warning in report["warnings"]]


def test_a_stalled_step_keeps_its_records_which_standard_tools_unpack(tmp_path):
    with steady_job(tmp_path) as job:
        job.order("steps", 40)
        job.order("stall", 1500)
        job.order("steps", 5)
        job.end()
    unpack = """jq -r 'select(.e == "detail" and .step == 40) | .lines' "$0" | base64 -d | zstd -d"""
    lines = subprocess.run(
        ["sh", "-c", unpack, job.trace], capture_output=True, check=True
    ).stdout.splitlines()
    matmuls = [record for record in map(json.loads, lines) if record["e"] == "gemm"]
    assert sum(2 * gemm["m"] * gemm["n"] * gemm["k"] for gemm in matmuls) == gemm_flops(40)


def test_at_its_budget_the_trace_is_whole_at_every_moment(tmp_path):
    copy, seen = tmp_path / "copy", [0]
    with steady_job(tmp_path / "traces", FASTMON_DISK_BUDGET_MB=0.3) as job:
        job.order("steps", 10)
        wait_until(lambda: flops_in(job.folder))
        for _ in range(8):
            job.order("steps", 400)
            with stopped(job.process):
                copy.write_bytes(job.trace.read_bytes())
            assert copy.stat().st_size <= 0.3 * 2**20
            seen.append(len(steps_in(copy)))
        job.end()
    assert seen == sorted(seen)
    report = report_of(job.folder)
    steps = report["ranks"][0]["steps"]
    assert len(steps) == 3210
    assert sum(step["flops"]["gemm"] for step in steps) == total_flops(3210)
    assert [step["flops"]["gemm"] for step in steps[-100:]] == list(map(gemm_flops, range(3110, 3210)))
    assert [warning["code"] for warning in report["warnings"]].count("disk_budget") == 1
    assert not list(job.folder.glob(".*.new"))


def test_a_disk_that_fills_leaves_the_latest_snapshot_whole(tmp_path):
    with steady_job(tmp_path) as job:
        job.order("steps", 100)
        job.order("begin", 1)
        flops = total_flops(100) + gemm_flops(100) // 3
        wait_until(lambda: flops_in(tmp_path) == flops)
        resource.prlimit(job.process.pid, resource.RLIMIT_FSIZE, [job.trace.stat().st_size] * 2)
        job.order("steps", 100)
        job.end()
    assert json.loads(job.trace.read_text().splitlines()[-1])["e"] == "snapshot"
    assert flops_in(tmp_path) >= flops


def test_dropped_records_make_the_step_time_an_estimate(tmp_path):
    with steady_job(tmp_path) as job:
        job.order("steps", 30)
        job.end()
    job.trace.write_text(job.trace.read_text() + '{"e":"dropped","host":9}\n')
    assert report_of(tmp_path)["summary"]["caveats"]["step_time_s"]["reason"] == "records were dropped"


def test_a_declared_step_kernel_cuts_the_whole_run(tmp_path):
    with steady_job(tmp_path, FASTMON_STEP_KERNEL="adamw") as job:
        job.order("steps", 30)
        job.end()
    rank = report_of(tmp_path, "--step-kernel", "adamw")["ranks"][0]
    assert (len(rank["steps"]), rank["step_method"]) == (30, "declared with --step-kernel adamw")


def test_a_stderr_that_nobody_reads_keeps_room_for_the_job(tmp_path):
    reader, writer = os.pipe()
    with steady_job(tmp_path, stderr=writer, FASTMON_STDERR_SUMMARIES=1) as job:
        job.order("steps", 2000)
        job.end()
    (unread,) = struct.unpack("i", fcntl.ioctl(reader, termios.FIONREAD, bytes(4)))
    assert 0 < unread < fcntl.fcntl(reader, fcntl.F_GETPIPE_SZ) / 2
    assert len(steps_in(tmp_path)) == 2000
    os.close(reader)
    os.close(writer)

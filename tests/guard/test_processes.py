"""Signals, System V objects, the scratch folder, and fastmon's own files."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from estimate.running import JOBS
from guard.running import command, guarded, make_project, run
from support.paths import FASTMON


def test_signals_reach_only_the_scripts_own_processes(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as other:
        script = f"""
os.kill({other.pid}, 9); os.killpg({other.pid}, 9); print(error_of(os.setpriority, 0, {other.pid}, 19))
one, group = (subprocess.Popen(['sleep', '600'], start_new_session=True) for _ in range(2))
one.terminate(); os.killpg(group.pid, 9); print(one.wait(), group.wait())
"""
        done = guarded(tmp_path, script)
    assert (done.stdout, other.returncode) == ("EPERM\n-15 -9\n", 0)
    assert "signals to processes other than its own" in done.stderr


def test_system_v_objects_are_the_scripts_own(tmp_path):
    libc, create, key = ctypes.CDLL(None), 0o1600, 0x46000000 + os.getpid()
    ours = libc.shmget(key, 4096, create)
    try:
        script = (
            f"print(libc.shmget({key}, 0, 0), libc.shmctl({ours}, 0, 0), libc.shmget({key}, 8, {create}))"
        )
        unseen, not_removed, its = map(int, guarded(tmp_path, script).stdout.split())
        left = [int(row.split()[1]) for row in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
        assert (unseen, not_removed) == (-1, -1) and its >= 0
        assert ours in left and its not in left
    finally:
        libc.shmctl(ours, 0, 0)


def test_a_crash_leaves_no_core_file(tmp_path):
    guarded(tmp_path, "subprocess.run('ulimit -c unlimited; kill -SEGV $$', shell=True)")
    assert list(tmp_path.iterdir()) == []


FILL = "\nwhile True: f.write(bytes(1 << 20)); time.sleep(0.01)"
FLOODS = {
    "file": "f = open('a', 'wb')" + FILL,
    "deleted-file": "f = open('a', 'wb'); os.remove('a')" + FILL,
    "allocation": "os.posix_fallocate(os.open('a', os.O_CREAT | os.O_RDWR), 0, 1 << 30)",
    "copy": "write('large', mode='a')",
}


@pytest.mark.parametrize("flood", FLOODS)
def test_scratch_space_is_capped(tmp_path, flood):
    project = make_project(tmp_path)
    (project / "large").write_bytes(b"x" * 2**21)
    assert "--scratch allows more" in guarded(project, FLOODS[flood], "--scratch", "0.001", code=2).stderr
    assert list(tmp_path.iterdir()) == [project]


def test_moving_a_large_file_takes_no_room(tmp_path):
    project = make_project(tmp_path)
    (project / "out/large").write_bytes(b"x" * 2**21)
    script = "os.rename('out', 'old'); os.rename('old/large', 'a'); print(len(read('a')))"
    assert guarded(project, script, "--scratch", "0.001").stdout == f"{2**21}\n"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_scratch_is_removed_however_fastmon_ends(tmp_path, ending):
    words = command("write('a'); print('ready', flush=True); time.sleep(600)")
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(words, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"ready\n" and list(tmp_path.iterdir())
        job.send_signal(ending)
        assert job.wait(60) == -ending
    deadline = time.monotonic() + 60
    while list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("traces", ["fastmon-traces", "out/traces"])
def test_traces_stay_and_the_scripts_files_beside_them_do_not(tmp_path, traces):
    job = f"{sys.executable} {JOBS / 'allocate.py'} 1; echo bad > {traces}/metrics.jsonl"
    script = f"mkdir -p {traces}; FASTMON_DIR={traces} {FASTMON} run -- sh -c '{job}'"
    run([FASTMON, "nullgpu", "H100", "--", "sh", "-ec", script], tmp_path)
    assert not (tmp_path / traces / "metrics.jsonl").exists()
    report = json.loads(run([FASTMON, "report", "--json", traces], tmp_path).stdout)
    assert report["ranks"][0]["memory"]["peak_device_bytes"] >= 2**30

"""`fastmon run` is as if it were not there, until it prints the report."""

import signal
import sys

from support.paths import FASTMON, SHIM
from support.shim_runs import PROGRAMS, SCENARIO, run


def fastmon_run(folder, *command, **variables):
    return run(folder, [FASTMON, "run", "--", *command], shim=False, **variables)


def test_keeps_the_output_and_exit_code_and_reports(tmp_path):
    result = fastmon_run(tmp_path, "sh", "-c", f"{SCENARIO} steps 12; exit 7")
    assert (result.code, result.output) == (7, "done\n")
    assert "NVIDIA A100-SXM4-80GB" in result.errors


def test_reports_its_own_run_among_others(tmp_path):
    fastmon_run(tmp_path, SCENARIO, "steps", 12, FASTMON_DIR="all", NULLGPU_CARD="NVIDIA L4")
    errors = fastmon_run(tmp_path, SCENARIO, "steps", 12, FASTMON_DIR="all").errors
    assert "A100" in errors
    assert "L4" not in errors


def test_keeps_other_preloads_and_the_commands_own_flags(tmp_path):
    result = fastmon_run(
        tmp_path, "sh", "-c", 'echo "$LD_PRELOAD" "$@"', "sh", "--help", "--", "a b", LD_PRELOAD="libm.so.6"
    )
    assert result.output == f"{SHIM.resolve()}:libm.so.6 --help -- a b\n"


def test_ends_by_the_signal_that_ended_the_job(tmp_path):
    assert fastmon_run(tmp_path, "sh", "-c", "kill -TERM $$").code == -signal.SIGTERM


def test_a_missing_command(tmp_path):
    result = fastmon_run(tmp_path, "no-such-command")
    assert (result.code, result.errors) == (
        127,
        "fastmon: cannot run no-such-command: No such file or directory\n",
    )


def test_explains_why_there_is_no_trace(tmp_path):
    result = fastmon_run(tmp_path, "true")
    assert result.code == 0
    assert "the shim saw no CUDA call" in result.errors
    opted_out = fastmon_run(tmp_path, "env", "FASTMON_DISABLE=1", SCENARIO, "launches").errors
    assert "may have made none, set FASTMON_DISABLE" in opted_out and "used CUDA" not in opted_out
    assert list(tmp_path.iterdir()) == []
    probe = run(tmp_path, [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"], shim=False)
    assert ("No NVIDIA driver" in result.errors) == (probe.code != 0)
    assert (
        "could not be written"
        in fastmon_run(tmp_path, SCENARIO, "launches", FASTMON_DIR="/dev/null/x").errors
    )
    assert "FASTMON_DISABLE is 1" in fastmon_run(tmp_path, SCENARIO, "launches", FASTMON_DISABLE=1).errors
    tidy = fastmon_run(tmp_path, "sh", "-c", f"{SCENARIO} launches; rm -r fastmon-traces")
    assert f"deleted from {tmp_path}/fastmon-traces" in tidy.errors


def test_reports_a_process_that_shares_only_the_trace_folder(tmp_path):
    elsewhere = ["env", "FASTMON_TRACE_LIST=/absent/list", SCENARIO, "steps", 12]
    assert "NVIDIA A100" in fastmon_run(tmp_path, *elsewhere, TMPDIR=tmp_path).errors
    assert list(tmp_path.rglob(".fastmon-run-*")) == []


def test_a_stalled_folder_holds_neither_the_start_nor_the_exit_code(tmp_path):
    (tmp_path / "stalled").touch()
    result = fastmon_run(tmp_path, "sh", "-c", "echo done; exit 3", LD_PRELOAD=PROGRAMS / "libbad_disk.so")
    assert (result.code, result.output) == (3, "done\n")
    assert "the trace folder does not answer" in result.errors


def test_the_job_inherits_ignored_signals_and_closed_descriptors(tmp_path):
    probe = "grep ^Sig[IB] /proc/self/status; ls /proc/self/fd"
    plain, watched = (
        run(
            tmp_path,
            ["bash", "-c", 'trap "" HUP PIPE; exec <&- "$@"', "bash", *prefix, "sh", "-c", probe],
            False,
        )
        for prefix in ([], [FASTMON, "run", "--"])
    )
    assert "SigIgn" in plain.output
    assert watched.output == plain.output

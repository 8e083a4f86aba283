"""Whatever happens to the trace folder or the shim's descriptors, the job goes on as it would have."""

import re
import shutil
import stat
import subprocess

import pytest
from support.shim_runs import PROGRAMS, SCENARIO, once_recorded, run, run_unharmed

BAD_DISK = PROGRAMS / "libbad_disk.so"


def test_the_jobs_own_files_survive_closed_descriptors(tmp_path):
    pauses = [once_recorded(tmp_path, "launch", count) for count in (1, 2)]
    result = run_unharmed(tmp_path, "closes_descriptors", pauses=pauses)
    assert "own file holds 0 bytes" in result.output
    assert (tmp_path / "own-file").read_text() == "written last"
    assert result.warnings == []


def test_a_deleted_folder(tmp_path):
    def delete():
        while (tmp_path / "fastmon-traces").exists():
            shutil.rmtree(tmp_path / "fastmon-traces", ignore_errors=True)

    (warning,) = run_unharmed(
        tmp_path, "pauses", pauses=[once_recorded(tmp_path, "launch", 1, delete)]
    ).warnings
    assert "No such file" in warning


def assert_no_death_is_reported(result):
    assert result.report["diagnoses"] == []
    assert any("no room to write" in warning["message"] for warning in result.report["warnings"])


def test_a_disk_that_fills(tmp_path):
    pause = once_recorded(tmp_path, "launch", 1, (tmp_path / "full").touch)
    result = run_unharmed(tmp_path, "pauses", pauses=[pause], also_preload=BAD_DISK)
    (warning,) = result.warnings
    assert re.search("No space left.* the trace ends here", warning)
    assert len(result.trace.all("launch")) == 1
    assert_no_death_is_reported(result)


def test_a_disk_that_is_full_from_the_start(tmp_path):
    (tmp_path / "full").touch()
    (warning,) = run_unharmed(tmp_path, "launches", also_preload=BAD_DISK).warnings
    assert re.search("No space left.* no trace", warning)


def test_a_limit_on_file_sizes_raises_no_signal(tmp_path):
    result = run_unharmed(tmp_path, "fills_disk")
    (warning,) = result.warnings
    assert "the trace ends here" in warning
    assert_no_death_is_reported(result)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_stalled_folder_never_stops_the_job_or_its_exit(tmp_path, from_the_start):
    stall = (tmp_path / "stalled").touch
    if from_the_start:
        stall()
    pauses = [] if from_the_start else [once_recorded(tmp_path, "launch", 1, stall)]
    result = run_unharmed(tmp_path, "pauses", pauses=pauses, also_preload=BAD_DISK)
    assert [len(trace.all("launch")) for trace in result.traces] == ([] if from_the_start else [1])


def test_a_slow_folder_gets_the_whole_trace(tmp_path):
    (tmp_path / "slow").touch()
    result = run(tmp_path, [SCENARIO, "launches", 3], also_preload=BAD_DISK)
    assert (len(result.trace.launches("touch")), len(result.trace.all("end"))) == (3, 1)


def test_an_unwritable_folder(tmp_path):
    (tmp_path / "file").touch()
    (warning,) = run_unharmed(tmp_path, "launches", FASTMON_DIR="file/traces").warnings
    assert re.search("cannot write to .*file/traces .* no trace; set FASTMON_DIR", warning)


def modes_after(folder, **variables):
    """Of all that is there after rank 0 of two nodes has run without a umask, as octal numbers."""
    variables |= {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "head", "MASTER_PORT": 1}
    result = run(folder, ["sh", "-c", 'umask 0; exec "$@"', "sh", SCENARIO, "steps", 8], **variables)
    assert result.trace.all("end")
    paths = [path for path in folder.rglob("*") if not path.is_symlink()]
    return {str(path.relative_to(folder)): f"{stat.S_IMODE(path.stat().st_mode):o}" for path in paths}


@pytest.mark.parametrize("chosen", ["", "traces", "out/traces/", "./out//traces/."])
def test_a_folder_that_fastmon_makes_is_private_and_ignores_itself(tmp_path, chosen):
    modes = modes_after(tmp_path, FASTMON_DIR=chosen)
    folders = {name: mode for name, mode in modes.items() if (tmp_path / name).is_dir()}
    assert folders.pop("out", "755") == "755"  # The job may keep its checkpoints there.
    assert set(folders.values()) == {"700"}
    (tmp_path / "out").mkdir(exist_ok=True)
    (tmp_path / "out/checkpoint").touch()
    status = "git init --quiet && git ls-files --others --exclude-standard"
    assert subprocess.check_output(status, shell=True, cwd=tmp_path, text=True) == "out/checkpoint\n"


@pytest.mark.parametrize(("chosen", "mode"), [("", "755"), ("", "750"), ("fastmon-traces", "755")])
def test_a_folder_that_the_user_made_decides_who_reads(tmp_path, chosen, mode):
    (tmp_path / "fastmon-traces").mkdir()
    (tmp_path / "fastmon-traces").chmod(int(mode, 8))
    modes = modes_after(tmp_path, FASTMON_DIR=chosen)
    assert modes == {name: mode if (tmp_path / name).is_dir() else "644" for name in modes}
    assert "fastmon-traces/.gitignore" not in modes

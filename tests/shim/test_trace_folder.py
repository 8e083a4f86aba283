"""Whatever happens to the trace folder or the shim's descriptors, the job goes on as it would have."""

import re
import shutil

import pytest
from support.shim_runs import PROGRAMS, once_recorded, run_unharmed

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


def test_a_disk_that_fills(tmp_path):
    pause = once_recorded(tmp_path, "launch", 1, (tmp_path / "full").touch)
    result = run_unharmed(tmp_path, "pauses", pauses=[pause], also_preload=BAD_DISK)
    (warning,) = result.warnings
    assert re.search("No space left.* the trace ends here", warning)
    assert len(result.trace.all("launch")) == 1


def test_a_disk_that_is_full_from_the_start(tmp_path):
    (tmp_path / "full").touch()
    (warning,) = run_unharmed(tmp_path, "launches", also_preload=BAD_DISK).warnings
    assert re.search("No space left.* no trace", warning)


def test_a_limit_on_file_sizes_raises_no_signal(tmp_path):
    (warning,) = run_unharmed(tmp_path, "fills_disk").warnings
    assert "the trace ends here" in warning


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_stalled_folder_never_stops_the_job_or_its_exit(tmp_path, from_the_start):
    stall = (tmp_path / "stalled").touch
    if from_the_start:
        stall()
    pauses = [] if from_the_start else [once_recorded(tmp_path, "launch", 1, stall)]
    result = run_unharmed(tmp_path, "pauses", pauses=pauses, also_preload=BAD_DISK)
    assert [len(trace.all("launch")) for trace in result.traces] == ([] if from_the_start else [1])


def test_an_unwritable_folder(tmp_path):
    (tmp_path / "file").touch()
    (warning,) = run_unharmed(tmp_path, "launches", FASTMON_DIR="file/traces").warnings
    assert re.search("cannot write to .*file/traces .* no trace; set FASTMON_DIR", warning)

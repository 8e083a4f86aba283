"""The guard on its own, with scripts that need no PyTorch. Every file here is made by the test."""

import os
import sqlite3
import subprocess
import sys

import pytest
from support.paths import FASTMON, ROOT

PRELUDE = """
import mmap, os, shutil, subprocess, sys
from pathlib import Path
def write(path, text="bad", mode="w"):
    with open(path, mode) as file:
        file.write(text)
def read(path):
    return Path(path).read_text()
"""


def contents(folder):
    def entry(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {str(path.relative_to(folder)): entry(path) for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path):
    """It lies in a temporary folder, as some real projects do."""
    folder = tmp_path / "project"
    (folder / "out/step-1").mkdir(parents=True)
    for name in ("notes.txt", "best.pt", "out/step-1/config.json"):
        (folder / name).write_text("good")
    (folder / "latest").symlink_to("out/step-1")
    return folder


def guarded(project, script, progress="early", stdout=subprocess.PIPE, **variables):
    scratch = project.parent / "scratch"
    scratch.mkdir(exist_ok=True)
    python = [sys.executable, "-IS", "-c", PRELUDE + script]
    done = subprocess.run(
        [ROOT / "build/tests/guarded", progress, scratch, *python],
        cwd=project,
        env=os.environ | {"TMPDIR": str(project.parent)} | variables,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


# Each script also checks that it sees what it would have seen without the guard.
CHANGES = {
    "overwrite": "write('notes.txt'); assert os.stat('notes.txt').st_size == 3",
    "append": "for n in '12': write('notes.txt', n, 'a')\nassert read('notes.txt') == 'good12'",
    "map": "mmap.mmap(os.open('notes.txt', os.O_RDWR), 0)[0] = 102; assert read('notes.txt') == 'food'",
    "truncate": "os.truncate('notes.txt', 2); assert read('notes.txt') == 'go'",
    "truncate-on-read": "os.open('notes.txt', os.O_RDONLY | os.O_TRUNC); assert read('notes.txt') == ''",
    "delete": "os.remove('notes.txt'); assert not os.path.exists('notes.txt')",
    "delete-and-make": "os.remove('best.pt'); write('best.pt', mode='x'); assert read('best.pt') == 'bad'",
    "replace": "write('new'); os.replace('new', 'best.pt'); assert read('best.pt') == 'bad'",
    "move-away": "os.rename('best.pt', 'old'); assert read('old') == 'good'; write('best.pt', mode='x')",
    "move-in": "write('../new'); shutil.move('../new', 'notes.txt'); assert read('notes.txt') == 'bad'",
    "move-folder": "os.rename('out', '../gone'); os.mkdir('out')",
    "move-project": "os.rename('../project', '../gone')",
    "clear-folder": "shutil.rmtree('out'); os.makedirs('out/step-1'); write('out/step-1/config.json')",
    "relative": "os.chdir('out/step-1'); write('../../out/./../notes.txt')",
    "folder-descriptor": "os.open('step-1/config.json', os.O_RDWR | os.O_TRUNC, dir_fd=os.open('out', 0))",
    "through-link": "write('latest/config.json'); assert read('out/step-1/config.json') == 'bad'",
    "link-in-temporary": "os.symlink(os.path.abspath('notes.txt'), '../link'); write('../link')",
    "hard-link": "os.link('notes.txt', '../link'); write('../link')",
    "relink": "os.remove('latest'); os.symlink('out', 'latest')",
    "reopen": "f = open('notes.txt'); write(f'/dev/fd/{f.fileno()}')",
    "shell": "subprocess.run(['/bin/sh', '-ec', 'echo bad > notes.txt; /bin/rm -r out'], env={}, check=True)",
    "tools": "assert os.system('cp notes.txt best.pt && sed -i s/o/a/ best.pt && mv best.pt out') == 0",
    "static": f"subprocess.run(['{ROOT}/build/tests/static_writer', 'notes.txt'], check=True)",
}


@pytest.mark.parametrize("change", CHANGES)
def test_existing_files_stay_as_they_were(project, change):
    before = contents(project)
    notes = guarded(project, CHANGES[change])
    assert contents(project) == before
    assert change == "hard-link" or "were left as they were" in notes


def test_notes_name_the_files(project):
    assert "left as they were: notes.txt." in guarded(project, "write('notes.txt', mode='a')")


def test_new_files_are_the_scripts_own(project):
    before = contents(project)
    script = """
os.mkdir('logs.new'); write('logs.new/a', 'one'); write('logs.new/b'); os.rename('logs.new', 'logs')
write('logs/a', 'two', 'a'); os.remove('logs/b')
"""
    assert guarded(project, script).endswith("stay, and may hold meaningless values: logs/a.\n")
    assert contents(project) == before | {"logs": True, "logs/a": b"onetwo"}


def test_temporary_and_cache_folders_are_free_but_for_checkpoints(project):
    free = ["../old.txt", "__pycache__/old.pyc", "kernels/old.pt"]
    for name in [*free, "../run/old.pt"]:
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("good")
    script = f"for name in {free}: write(name)\nshutil.rmtree('../run')"
    guarded(project, script, TRITON_CACHE_DIR=str(project / "kernels"))
    assert [(project / name).read_text() for name in free] == ["bad"] * 3
    assert (project / "../run/old.pt").read_text() == "good"


def test_the_whole_checkout_is_kept(project):
    (project / ".git").mkdir()
    guarded(project / "out/step-1", "write('../../notes.txt')", TMPDIR=str(project.parent))
    assert (project / "notes.txt").read_text() == "good"


def test_calls_fail_as_they_would(project):
    script = """
for call in (lambda: write('notes.txt', mode='x'), lambda: os.remove('out'), lambda: os.rmdir('out'),
             lambda: os.remove('none'), lambda: write('none/a'), lambda: write('notes.txt/a'),
             lambda: write('out')):
    try: call()
    except OSError as error: print(error.errno)
"""
    plain = subprocess.check_output([sys.executable, "-c", PRELUDE + script], cwd=project, text=True)
    assert len(plain.split()) == 7
    assert guarded(project, script) == plain


def test_output_sent_to_a_file_arrives(project):
    with open(project / "notes.txt", "a") as output:
        guarded(project, "write('/dev/stdout', ' day', 'a')", stdout=output)
    assert (project / "notes.txt").read_text() == "good day"


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_database_works_and_keeps_its_rows(project, journal):
    database = sqlite3.connect(project / "runs.db")
    database.executescript(f"pragma journal_mode={journal}; create table runs(n); insert into runs values(1)")
    database.close()
    before = contents(project)
    script = """
import sqlite3
database = sqlite3.connect('runs.db')
database.executescript('insert into runs values(2)')
assert database.execute('select sum(n) from runs').fetchone() == (3,)
os._exit(0)
"""
    guarded(project, script)
    assert contents(project) == before


def test_a_huge_file_is_not_copied(project):
    os.truncate(project / "notes.txt", 2**30 + 1)
    script = """
write('best.pt', mode='a')
try: open('notes.txt', 'r+')
except PermissionError: write('notes.txt', mode='a')
"""
    assert "was refused notes.txt" in guarded(project, script)
    assert (project / "notes.txt").stat().st_size == 2**30 + 1


SAVES = {
    "direct": "write('out/step-2/model.safetensors')",
    "renamed": "write('out/step-2/x'); os.rename('out/step-2/x', 'out/step-2/model.safetensors')",
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("progress", ["not-started", "early", "enough"])
def test_a_file_named_like_a_checkpoint_is_a_save(project, progress, save):
    before = contents(project)
    output = guarded(project, f"os.mkdir('out/step-2'); {SAVES[save]}; print('went on')", progress)
    assert ("went on" in output) == (progress != "enough")
    assert ("stopped before saving out/step-2/model.safetensors" in output) == (progress == "enough")
    assert ("discarded: out/step-2/model.safetensors" in output) == (progress == "early")
    real = {"out/step-2": True, "out/step-2/model.safetensors": b"bad"} if progress == "not-started" else {}
    assert contents(project) == before | real


def test_nothing_runs_where_the_kernel_refuses_the_filter(project):
    """A process can have only one such filter, so the outer guard makes the inner one fail."""
    script = f"""
for options in ([], ['--unguarded']):
    command = ['{FASTMON}', 'estimate', '--gpu', 'H100', *options, '--', 'touch', f'ran-{{len(options)}}']
    subprocess.run(command, stderr=sys.stdout)
"""
    assert "cannot guard your files" in guarded(project, script)
    assert [path.name for path in project.glob("ran-*")] == ["ran-1"]


def test_trackers_are_off_whatever_the_user_set(project):
    script = "for name in ('WANDB_MODE', 'MLFLOW_TRACKING_URI', 'MLFLOW_RUN_ID'): print(os.getenv(name))"
    output = guarded(project, script, WANDB_MODE="online", MLFLOW_TRACKING_URI="mine", MLFLOW_RUN_ID="1")
    assert output.split() == ["disabled", f"sqlite:///{project.parent}/scratch/mlflow.db", "None"]

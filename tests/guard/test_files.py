"""The script sees what it would see without the guard, and nothing of it lasts."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from guard.running import IN_CONTAINER, PRELUDE, command, guarded, make_project, run, snapshot
from support.paths import FASTMON, ROOT

SHOW_FILES = """
for folder, folders, files in sorted(os.walk(TOP)):
    for path in sorted(Path(folder, name) for name in folders + files):
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        print(path.relative_to(TOP), oct(path.lstat().st_mode), repr(content).replace(TOP, ''))
"""

CHANGES = {
    "overwrite": "write('notes.txt'); print(os.stat('notes.txt').st_size)",
    "append": "for n in '12': write('notes.txt', n, 'a')",
    "map": "mmap.mmap(os.open('notes.txt', os.O_RDWR), 0)[0] = 102",
    "truncate": "os.truncate('notes.txt', 2); os.open('best.pt', os.O_RDONLY | os.O_TRUNC)",
    "delete-and-make": "os.remove('notes.txt'); os.remove('best.pt'); write('best.pt', mode='x')",
    "replace": """
write('new'); os.replace('new', 'best.pt'); os.replace('notes.txt', 'out/step-1/config.json')""",
    "move-folder": """
os.rename('out', '../old'); os.mkdir('out'); write('../old/step-1/config.json', mode='a')""",
    "move-own-folder": """
os.rename('../project', '../moved'); write('a'); print(Path.cwd().name, read('best.pt'))""",
    "clear-folder": "shutil.rmtree('out'); os.makedirs('out/step-1'); print(os.listdir('latest'))",
    "relative": "os.chdir('latest'); write('../../out/./../notes.txt')",
    "folder-descriptor": "os.open('step-1/config.json', os.O_RDWR | os.O_TRUNC, dir_fd=os.open('out', 0))",
    "links": """
os.symlink(TOP + '/project/notes.txt', '../a'); write('../a'); os.link('best.pt', 'b'); write('b')""",
    "relink": "os.remove('latest'); os.symlink('out', 'latest'); print(os.listdir('latest/'))",
    "modes": "os.chmod('out', 0o750); os.fchmod(os.open('best.pt', 0), 0o400); os.umask(0); write('a')",
    "times": "os.utime('best.pt', (1, 2)); shutil.copy2('best.pt', 'a'); print(os.stat('a').st_mtime)",
    "attributes": "print(error_of(os.setxattr, 'best.pt', 'user.a', b'1'), os.listxattr('best.pt'))",
    "reopen": "f = open('notes.txt'); write(f'/dev/fd/{f.fileno()}'); write('/proc/self/cwd/best.pt')",
    "early-reader": """
f = os.open('notes.txt', 0); os.read(f, 2); write('notes.txt', '!', 'a')
print(os.read(f, 9), os.get_inheritable(f))""",
    "early-reader-elsewhere": """
f = os.open('notes.txt', 0); sh('echo more >> notes.txt')
print(os.stat('notes.txt').st_size, os.read(f, 99))""",
    "shared-offset": """
f = os.open('notes.txt', 0); g = os.dup(f); write('notes.txt', '!', 'a')
print(os.read(f, 2), os.read(g, 2))""",
    "early-lock": """
import fcntl
def is_free(): return subprocess.call('exec 9>>notes.txt; flock -n 9', shell=True) == 0
f = os.open('notes.txt', 0)
for step in (fcntl.LOCK_EX, fcntl.LOCK_UN, fcntl.LOCK_SH): fcntl.flock(f, step); print(is_free())
f = os.open('best.pt', 0); fcntl.flock(f, fcntl.LOCK_EX); other = open('best.pt', 'a')
os.close(f); fcntl.flock(other, fcntl.LOCK_EX)""",
    "watch": """
f = libc.inotify_init1(os.O_NONBLOCK); libc.inotify_add_watch(f, b'notes.txt', 2)
write('notes.txt', '!', 'a'); print(len(os.read(f, 16)))""",
    "nameless": """
f = os.open('.', os.O_TMPFILE | os.O_RDWR, 0o600); write(f'/proc/self/fd/{f}')
os.link(f'/proc/self/fd/{f}', 'named', src_dir_fd=f)""",
    "enter-new-folder": """
os.makedirs('runs/1'); os.chdir('runs/1'); write('log'); write('../../notes.txt'); sh('ls -a . ..; cp log b')
print(os.getcwd().removeprefix(TOP), os.readlink('/proc/self/cwd').removeprefix(TOP))""",
    "execute": """
shutil.copy('/bin/sh', 'shell'); write('run', f'#!{os.getcwd()}/shell -e\\necho $0 "$@" > best.pt')
os.chmod('run', 0o755); sh('./run "a b" c')""",
    "compile": """
write('a.c', 'int answer() { return 42; }'); sh('cc -shared -o a.so a.c')
print(ctypes.CDLL('./a.so').answer())
os.remove('a.so')""",
    "import": """
sys.dont_write_bytecode = True; sys.path.append(os.getcwd()); os.utime('.', (1, 1)); import json
write('made.py', 'print(1)'); import made""",
    "pipe": "sh('mkfifo pipe; echo through > pipe & cat pipe')",
    "many": """
for n in range(1500): write(f'out/{n:040}')
print(len(set(os.listdir('out')))); sh('find out -name "*[0-8]" -type f -delete')""",
    "shell": "sh('echo bad > notes.txt; /bin/rm -r out', env={})",
    "tools": """
sh('cp -a out copy; sed -i s/o/a/ best.pt; mv best.pt out; tar cf - out | tar xf - -C copy; rm -r out')""",
    "static": f"sh('{ROOT}/build/tests/static_writer notes.txt')",
    "errors": """
for path in ('notes.txt', 'notes.txt/', 'notes.txt/a', 'none/a', 'out', 'latest', ''):
    print(*(error_of(call, path) for call in (os.mkdir, os.rmdir, os.chdir, os.readlink, os.listdir)))
    print(error_of(write, path, '', 'x'), error_of(os.rename, 'out', path))
print(error_of(os.remove, 'out'), error_of(write, 'out'), error_of(os.rename, 'out', 'out/step-1/a'))""",
    "random": """
import random; random.seed(1)
names = ['out', 'step-1', 'best.pt', 'config.json', 'latest']
def path(): return '/'.join(random.choices(names, k=random.randint(1, 2)))
def append(name): write(name, 'x', 'a')
def listed(name): print(sorted(os.listdir(name)))
for _ in range(3000):
    call = random.choice([os.mkdir, os.rmdir, os.remove, os.stat, append, listed, os.rename, os.symlink])
    paths = [path(), path()] if call in (os.rename, os.symlink) else [path()]
    print(call.__name__, paths, error_of(call, *paths) is None)""",
}


def with_view(change):
    return f"TOP = os.path.dirname(os.getcwd())\n{CHANGES[change]}\nsys.stdout.flush()\n{SHOW_FILES}"


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


@pytest.mark.parametrize("change", CHANGES)
def test_changes_are_seen_and_do_not_last(tmp_path, change):
    plain, project = make_project(tmp_path / "plain"), make_project(tmp_path / "guarded")
    expected = run([sys.executable, "-uIS", "-c", PRELUDE + with_view(change)], plain).stdout
    before = snapshot(project.parent)
    script = "sys.stdout.reconfigure(write_through=True)\n" + with_view(change)
    assert guarded(project, script).stdout.splitlines() == expected.splitlines()
    assert snapshot(project.parent) == before


def test_existing_hard_links_stay_one_file(project):
    for name in ("out/twin", "third"):
        os.link(project / "best.pt", project / name)
    before = snapshot(project)
    script = """
early = open('third'); write('best.pt', 'new')
print(read('out/twin'), early.read(), os.path.samefile('best.pt', 'out/twin'))
os.remove('best.pt'); write('out/twin', 'er', 'a'); print(read('third'))
"""
    assert guarded(project, script).stdout == "new new True\nnewer\n"
    assert snapshot(project) == before


def test_a_reader_that_may_have_missed_a_change_is_named(project):
    notes = guarded(project, "os.dup(os.open('notes.txt', 0)); write('notes.txt')").stderr
    assert "had notes.txt open for reading before its first change" in notes


def test_it_needs_neither_root_nor_namespaces():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # Another user cannot enter pytest's folders.
        top = Path(name)
        shutil.copytree(ROOT / "build/lib/nullgpu", top / "lib/nullgpu")
        (top / "bin").mkdir()
        fastmon = shutil.copy(FASTMON, top / "bin")
        plain, project = make_project(top / "plain"), make_project(top / "guarded")
        for folder in (plain.parent, project.parent):
            (folder / "read-only").touch(0o444)
            (folder / "closed").mkdir(0o555)
        if os.getuid() == 0:
            subprocess.run(["chown", "-R", "65534", top], check=True)
        script = f"""TOP = os.path.dirname(os.getcwd())
print(os.getuid() != 0, libc.unshare(0x10000000))
print(error_of(write, '../read-only', '', 'a'), error_of(os.mkdir, '../closed/a'))
{CHANGES["execute"]}; os.chmod('out', 0o500); print(error_of(write, 'out/a'), flush=True)
{CHANGES["enter-new-folder"]}; os.chmod('.', 0o500)
{SHOW_FILES}"""
        container, python = [IN_CONTAINER, "unshare,mount,pidfd_getfd"], "/usr/bin/python3"
        expected = run([*container, python, "-IS", "-c", PRELUDE + script], plain).stdout
        assert expected.startswith("True -1\nEACCES EACCES\nEACCES\n")
        before = snapshot(project.parent)
        assert run([*container, *command(script, fastmon=fastmon, python=python)], project).stdout == expected
        assert snapshot(project.parent) == before

        for denied in ("seccomp", "process_vm_readv"):
            refused = run([IN_CONTAINER, denied, *command("print(1)", fastmon=fastmon)], project, code=2)
            assert refused.stdout == "" and "cannot guard your files" in refused.stderr
        unguarded = command("write('best.pt')", "--unguarded", fastmon=fastmon, python=python)
        run([IN_CONTAINER, "seccomp", *unguarded], project)
        assert (project / "best.pt").read_text() == "bad"


def test_notes_name_what_was_thrown_away(project):
    notes = guarded(
        project, "write('added'); write('notes.txt', mode='a'); write('a'); os.remove('a')"
    ).stderr
    assert notes == "fastmon: The script's changes to files were thrown away: notes.txt, added.\n"
    assert guarded(project, "read('notes.txt'); open('best.pt', 'r+')").stderr == ""


def test_shared_memory_and_semaphores_work_and_do_not_last(project):
    name = f"fastmon-test-{os.getpid()}"
    script = f"""
import multiprocessing
def work(lock):
    with lock: write('/dev/shm/{name}', 'shared')
context = multiprocessing.get_context('fork')
child = context.Process(target=work, args=[context.Lock()])
child.start(); child.join(); print(read('/dev/shm/{name}'))
"""
    done = guarded(project, script)
    assert (done.stdout, done.stderr) == ("shared\n", "")
    assert not Path("/dev/shm", name).exists()


def test_only_the_standard_streams_lead_out(project):
    script = """
write('/dev/stdout', ' day'); os.write({0}, b'bad'); os.write({1}, b'x')
assert read('best.pt') == 'badd'
"""
    reader, writer = os.pipe()
    with open(project / "notes.txt", "a") as output, open(project / "best.pt", "r+") as other:
        guarded(
            project, script.format(other.fileno(), writer), stdout=output, pass_fds=[other.fileno(), writer]
        )
    os.close(writer)
    assert [(project / name).read_text() for name in ("notes.txt", "best.pt")] == ["good day", "good"]
    assert os.read(reader, 1) == b""
    os.close(reader)


def test_another_process_s_files_and_pipes_are_safe(project):
    os.mkfifo(project / "pipe")
    with tempfile.TemporaryFile(dir=project) as nameless:
        link = f"/proc/{os.getpid()}/fd/{nameless.fileno()}"
        output = guarded(project, f"print(error_of(write, '{link}'), error_of(write, 'pipe'))").stdout
        assert (output, nameless.read()) == ("EACCES EACCES\n", b"")


def test_io_uring_is_absent(project):
    script = (
        "libc.syscall(425, 1, ctypes.create_string_buffer(120)); print(errno.errorcode[ctypes.get_errno()])"
    )
    assert guarded(project, script).stdout == "ENOSYS\n"


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_database_works_and_keeps_its_rows(project, journal):
    database = sqlite3.connect(project / "runs.db")
    database.executescript(f"pragma journal_mode={journal}; create table runs(n); insert into runs values(1)")
    database.close()
    before = snapshot(project)
    script = """
import sqlite3
reader = sqlite3.connect('file:runs.db?mode=ro', uri=True); reader.execute('select n from runs').fetchall()
sqlite3.connect('runs.db').executescript('insert into runs values(2)')
print(reader.execute('select sum(n) from runs').fetchone())
"""
    assert guarded(project, script).stdout == "(3,)\n"
    assert snapshot(project) == before

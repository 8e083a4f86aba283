"""A signal's handler interrupts the calls that it would without the guard, and no others."""

import platform

import pytest
from guard.running import guarded

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only SIGCHLD is safe elsewhere")

TIMER = """
import signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
"""


def test_calls_on_paths_are_not_interrupted(tmp_path):
    script = f"""{TIMER}
for _ in range(1500):
    os.mkdir('a'); os.stat('a'); os.listdir('.'); os.rmdir('a'); assert libc.close(libc.open(b'.', 0)) == 0
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    guarded(tmp_path, script)


def test_blocking_calls_are_interrupted(tmp_path):
    calls = [
        "read(os.pipe()[0], space, 1)",
        "recv(pair[0].fileno(), space, 1, 0)",
        "accept(server.fileno(), None, None)",
        "usleep(200_000_000)",
        "waitpid(child.pid, None, 0)",
        "flock(os.open('lock', 0), 2)",
        "open(b'pipe', 0)",
        "sem_wait(space)",
    ]
    script = f"""
pair, server = socket.socketpair(), socket.create_server(('127.0.0.1', 0))
child = subprocess.Popen(['sleep', '600'])
libc.flock(os.open('lock', os.O_CREAT), 2); os.mkfifo('pipe'); space = ctypes.create_string_buffer(64)
{TIMER}
signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
for call in {calls}: print(eval('libc.' + call), errno.errorcode[ctypes.get_errno()])
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    assert guarded(tmp_path, script).stdout.splitlines() == ["-1 EINTR"] * len(calls)


def test_a_handler_that_restarts_calls_still_does(tmp_path):
    script = """
import signal
libc.signal(signal.SIGALRM, libc.getpid); signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
child = subprocess.Popen('sleep 0.2; echo', shell=True, stdout=subprocess.PIPE)
print(libc.read(child.stdout.fileno(), ctypes.create_string_buffer(1), 1))
"""
    assert guarded(tmp_path, script).stdout == "1\n"

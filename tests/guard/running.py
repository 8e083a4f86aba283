"""Runs scripts that need no PyTorch under the guard of `fastmon nullgpu`."""

import os
import subprocess
import sys

from support.paths import FASTMON, ROOT

IN_CONTAINER = ROOT / "build/tests/in_container"
PRELUDE = """
import ctypes, errno, mmap, os, shutil, socket, subprocess, sys, time
from pathlib import Path
libc = ctypes.CDLL(None, use_errno=True)
def write(path, text="bad", mode="w"):
    with open(path, mode) as file:
        file.write(text)
def read(path):
    return Path(path).read_text()
def sh(line, **options):
    subprocess.run(["/bin/sh", "-ec", line], check=True, **options)
def error_of(call, *arguments):
    try: call(*arguments)
    except OSError as error: return errno.errorcode[error.errno]
"""


def command(script, *options, fastmon=FASTMON, python=sys.executable):
    return [fastmon, "nullgpu", *options, "H100", "--", python, "-IS", "-c", PRELUDE + script]


def run(words, folder, code=0, variables=None, **options):
    """Scratch space lies beside the folder."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    env = os.environ | {"TMPDIR": str(folder.parent)} | (variables or {})
    done = subprocess.run(words, cwd=folder, env=env, text=True, timeout=300, **options)
    assert done.returncode == code, done.stderr
    return done


def guarded(folder, script, *flags, **options):
    return run(command(script, *flags), folder, **options)


def make_project(parent):
    folder = parent / "project"
    (folder / "out/step-1").mkdir(parents=True)
    for name in ("notes.txt", "best.pt", "out/step-1/config.json"):
        (folder / name).write_text("good")
    (folder / "latest").symlink_to("out/step-1")
    return folder


def snapshot(folder):
    """Any change to a file, even to its attributes, sets its ctime."""

    def entry(path):
        return path.lstat().st_ctime_ns, path.is_symlink() or not path.is_file() or path.read_bytes()

    return {path: entry(path) for path in folder.rglob("*")}

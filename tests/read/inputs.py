"""The samples, and the command as the tests of its inputs run it."""

import json
import sqlite3
import subprocess
from pathlib import Path

from support.paths import FASTMON

SAMPLES = Path(__file__).parent / "samples"
TORCH = (SAMPLES / "torch.json").read_bytes()
SHIM = (SAMPLES / "fastmon.jsonl").read_bytes()


def run(*paths, **options):
    return subprocess.run([FASTMON, "report", "--json", *paths], capture_output=True, timeout=60, **options)


def report(*paths, **options):
    done = run(*paths, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*paths, **options):
    done = run(*paths, **options)
    assert done.returncode > 0
    return done.stderr.decode()


def warning(result, code):
    return " ".join(entry["message"] for entry in result["warnings"] if entry["code"] == code)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def zstd(content):
    return subprocess.run(["zstd"], input=content, capture_output=True, check=True).stdout


def nsight_export():
    database = sqlite3.connect(":memory:")
    database.executescript((SAMPLES / "nsight.sql").read_text())
    return database.serialize()

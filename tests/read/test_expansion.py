"""Small files that claim huge sizes, or unpack to them, get an answer in a gigabyte."""

import base64
import io
import json
import resource
import subprocess
import tarfile

import pytest
import zstandard
from read.inputs import SHIM, save
from support.paths import FASTMON

MEGABYTE = 1 << 20
HEADER = json.loads(SHIM.split(b"\n", 1)[0])


def lines(*records):
    return b"".join(json.dumps(record, separators=(",", ":")).encode() + b"\n" for record in records)


def packed(content):
    return base64.b64encode(zstandard.compress(content)).decode()


def repeated(start, part, megabytes, end=b""):
    block = zstandard.compress(part * (MEGABYTE // len(part)))
    return zstandard.compress(start) + block * megabytes + zstandard.compress(end)


def summaries(*records):
    return lines(HEADER, {"e": "summaries"}, *records)


def step(number, **more):
    return {"e": "step", "n": number, "t": 1000 * number, "end": 1000 * number + 900} | more


def many_collectives():
    count = b"\x80\x80\x80\x02"  # Two million, of eight bytes each.
    return summaries(*(step(n, collectives=packed(count + bytes(8 * 2**21 + 2))) for n in range(40)))


def many_empty_records():
    totals = b'{"e":"totals","kernels":[' + b"{}," * (7 * MEGABYTE) + b"{}]}\n"
    return summaries(step(0), {"e": "snapshot", "totals": True, "lines": packed(totals)})


def log_of_many_processes():
    def frame(rank):
        message = lines(HEADER | {"rank": rank, "pid": rank}, step(0), step(500_000))
        return f"[fastmon-trace {rank:x} 0 1 of 1] {packed(message).replace('/', '_')}\n".encode()

    return b"".join(map(frame, range(200)))


def huge_member():
    member = tarfile.TarInfo("zeros")
    member.size = 7 << 30
    return repeated(member.tobuf(), b"\0", 7 << 10)


def member_that_is_compressed_again():
    content, archive = repeated(b'{"traceEvents": [', b" ", 5000), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as writer:
        member = tarfile.TarInfo("trace")
        member.size = len(content)
        writer.addfile(member, io.BytesIO(content))
    return archive.getvalue()


MERGED = {"e": "merged", "steps": 10**9, "mean": {"step": {"end": 1000}}}
# Each with what the answer must say.
FILES = {
    "parts of a log's messages": (
        lambda: b"".join(b"[fastmon-trace ab %d 16384 of 16384] A\n" % n for n in range(5000)),
        "cut off or damaged",
    ),
    "lost steps in a log": (log_of_many_processes, "oldest steps are not listed"),
    "merged steps": (lambda: summaries(*(MERGED | {"dev": dev} for dev in range(64))), "are not listed"),
    "collectives": (many_collectives, "1,000 times its size"),
    "empty records": (many_empty_records, "1,000 times its size"),
    "white space": (lambda: repeated(b'{"traceEvents": [', b" ", 5000), "1,000 times its size"),
    "an Nsight export": (lambda: repeated(b"SQLite format 3\0", b"\0", 5000), "1,000 times its size"),
    "a member of an archive": (huge_member, "1,000 times its size"),
    "compression in an archive": (member_that_is_compressed_again, "1,000 times its size"),
    "the job's size": (
        lambda: SHIM.replace(b'"world_size":1', b'"world_size":16000000'),
        "1 of 16000000 ranks",
    ),
}


def answer(*words):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (1000 * MEGABYTE, 1000 * MEGABYTE))

    done = subprocess.run([FASTMON, *words], capture_output=True, text=True, preexec_fn=limit, timeout=100)
    assert done.returncode in (0, 2)
    return " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize("kind", FILES)
def test_a_report(tmp_path, kind):
    make, words = FILES[kind]
    file = save(tmp_path / "file", make())
    assert file.stat().st_size < MEGABYTE / 2
    assert words in answer("report", file)


def test_a_saved_report(tmp_path):
    file = save(tmp_path / "file", repeated(b'{"schema": [', b"{},", 60, b"{}]}"))
    assert "1,000 times its size" in answer("diff", file, file)

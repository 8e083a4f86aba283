import random
import subprocess

from hardware.archive import SUFFIX, Archive, unpack

CASES = ["main", "sound", "failed", "huge"]


def archive_of(folder, trace_bytes, most_bytes):
    archive = Archive(folder / f"check{SUFFIX}", CASES, most_bytes)
    for name, size in trace_bytes.items():
        for part in "traces", ".inductor":
            (folder / name / part).mkdir(parents=True)
            (folder / name / part / "rank0.jsonl").write_bytes(random.Random(name).randbytes(size))
        (folder / name / "job.log").write_text("first\n" + "noise\n" * 200_000 + "last\n")
        archive.add(folder / name, failed=name == "failed")
    return archive, archive.write({"results.json": "{}"})


def listing(archive):
    return set(subprocess.check_output(["tar", "-tf", archive.path], text=True).split())


def test_it_holds_traces_and_both_ends_of_a_long_log_but_no_cache(tmp_path):
    archive, left_out = archive_of(tmp_path, {"main": 1000}, 100_000)
    assert (listing(archive), left_out) == ({"main/job.log", "main/traces/rank0.jsonl", "results.json"}, [])
    unpack(archive.path, tmp_path / "again")
    trace = "main/traces/rank0.jsonl"
    assert (tmp_path / "again" / trace).read_bytes() == (tmp_path / trace).read_bytes()
    log = (tmp_path / "again/main/job.log").read_text()
    assert log.startswith("first\n") and log.endswith("last\n") and "left out the middle" in log


def test_past_its_limit_it_keeps_every_log_and_the_traces_that_tell_most(tmp_path):
    sizes = {"main": 40_000, "sound": 40_000, "failed": 40_000, "huge": 90_000}
    archive, left_out = archive_of(tmp_path, sizes, 100_000)
    assert archive.path.stat().st_size <= 100_000
    assert left_out == ["the traces of huge", "the traces of sound"]
    traces = {f"{name}/traces/rank0.jsonl" for name in ("main", "failed")}
    assert listing(archive) == {
        "results.json",
        "left-out.txt",
        *traces,
        *(f"{name}/job.log" for name in CASES),
    }

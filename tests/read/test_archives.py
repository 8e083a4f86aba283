"""A tar or zip of a run gives the report of its folder."""

import io
import json
import shutil
import subprocess
import tarfile
import zipfile

import pytest
from read.inputs import SHIM, TORCH, nsight_export, refusal, report, save, warning, zstd
from support.paths import FASTMON

# Its job was killed, so only the tail file tells how long it lived.
KILLED = SHIM[: SHIM.index(b'{"e":"end"')]


def tar_of(files, mode="w"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


ARCHIVES = {
    "tar": tar_of,
    "tar.gz": lambda files: tar_of(files, "w:gz"),
    "tar.bz2": lambda files: tar_of(files, "w:bz2"),
    "tar.xz": lambda files: tar_of(files, "w:xz"),
    "tar.zst": lambda files: zstd(tar_of(files)),
    "zip": zip_of,
    "stored zip": lambda files: zip_of(files, zipfile.ZIP_STORED),
}


def ranks(count):
    return {f"läuf/node{rank}/t": TORCH.replace(b'"rank": 0', b'"rank": %d' % rank) for rank in range(count)}


def as_a_folder(tmp_path, files):
    """The report on a folder that has the archive's name, so that the paths in both are equal."""
    for name, content in files.items():
        save(tmp_path / "run" / name, content)
    result = report(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    return result


@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_reads_as_its_folder(tmp_path, kind):
    files = ranks(2) | {"läuf/node0/old/t": TORCH, "läuf/notes": b"text", "__MACOSX/._t": b"\0\5"}
    expected = as_a_folder(tmp_path, files)
    assert (len(expected["ranks"]), "notes" in warning(expected, "skipped_file")) == (2, True)
    assert report(save(tmp_path / "run", ARCHIVES[kind](files))) == expected


@pytest.mark.parametrize("content", [zstd(SHIM), nsight_export()], ids=["compressed", "nsight"])
def test_each_kind_of_trace(tmp_path, content):
    expected = as_a_folder(tmp_path, {"t": content})
    assert report(save(tmp_path / "run", tar_of({"./t": content}))) == expected


def test_a_tail_file_goes_with_its_trace(tmp_path):
    beat = {"e": "beat", "t": 3_600 * 10**9, "seen": 3_600 * 10**9, "pid": 9, "machine": "other"}
    files = {"rank0.jsonl": KILLED, "rank0.tail": json.dumps(beat, separators=(",", ":")).encode() + b"\n"}
    expected = as_a_folder(tmp_path, files)
    assert expected != as_a_folder(tmp_path, {"rank0.jsonl": KILLED})
    assert report(save(tmp_path / "run", zip_of(files))) == expected


def test_archives_in_a_folder_are_opened_only_where_it_has_no_trace(tmp_path):
    for number, (name, content) in enumerate(ranks(2).items()):
        save(tmp_path / f"node{number}.zip", zip_of({name: content}))
    assert len(report(tmp_path)["ranks"]) == 2
    save(tmp_path / "trace", TORCH)
    result = report(tmp_path)
    assert (len(result["ranks"]), "it is an archive" in warning(result, "skipped_file")) == (1, True)


def test_the_archives_of_several_nodes_through_one_pipe():
    joined = b"".join(tar_of({"traces/t": content}, "w:gz") for content in ranks(2).values())
    assert len(report("-", input=joined)["ranks"]) == 2


def test_perfetto_gets_the_kernels(tmp_path):
    def exported(path):
        words = [FASTMON, "export", path, "--format", "perfetto", "-o", "-"]
        return subprocess.run(words, capture_output=True, check=True).stdout

    assert b"ampere_sgemm" in exported(save(tmp_path / "run", zip_of({"t": SHIM})))


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_one_that_is_cut_off_gives_what_it_holds(tmp_path, kind):
    whole = ARCHIVES[kind](ranks(3))
    result = report(save(tmp_path / "run", whole[: whole.index(b"uf/node2/t") + 100]))
    assert len(result["ranks"]) == 2
    assert "run is cut off" in warning(result, "cut_off")


def test_no_file_is_written_under_a_members_name(tmp_path):
    (tmp_path / "temporary").mkdir()
    archive = save(tmp_path / "run", tar_of({"../t": TORCH, str(tmp_path / "notes"): b"{}"}))
    assert len(report(archive, env={"TMPDIR": tmp_path / "temporary"})["ranks"]) == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["run", "temporary"]
    assert "TMPDIR" in refusal(archive, env={"TMPDIR": tmp_path / "absent"})


def encrypted(content):
    return content[:6] + b"\1" + content[7:]


REFUSED = {
    "PyTorch checkpoint": zip_of({"model/data.pkl": b"\x80\2", "model/data/0": bytes(64)}),
    "within another": tar_of({"inner.zip": zip_of(ranks(1))}),
    "encrypted": encrypted(zip_of(ranks(1))),
    "not a trace": tar_of({"notes": b"text"}),
    "before its first file": tar_of(ranks(1), "w").replace(b"0000644", b"0000600"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_cause(tmp_path, cause):
    assert cause in refusal(save(tmp_path / "run", REFUSED[cause]))

"""`fastmon estimate` on PyTorch scripts that save. Every file here is made by the test."""

import re
from pathlib import Path

from estimate.running import estimate_json
from support.paths import PYTHON

JOBS = Path(__file__).with_name("jobs")


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def guard_notes(report):
    return " ".join(warning["message"] for warning in report["warnings"] if warning["code"] == "guard")


def test_early_saves_are_discarded_and_the_next_stops_the_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("best.pt", "train.log"):
        Path(name).write_text("good")
    report, output = estimate_json("--gpu H100", PYTHON, JOBS / "saver.py")

    files = files_in(tmp_path)
    assert files.pop("tokens.pt")
    assert files == {"best.pt": b"good", "train.log": b"good"}
    assert "went on" not in output
    assert "stopped before saving step-2/state." in guard_notes(report)
    assert report["ranks"][0]["memory"]["peak_allocated_bytes"] == int(re.search(r"peak (\d+)", output)[1])


def test_trainer_keeps_its_old_checkpoints_and_uploads_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out/checkpoint-1").mkdir(parents=True)
    Path("out/checkpoint-1/model.safetensors").write_text("good")
    before = files_in(tmp_path)
    # Offline, a request to the Hub would fail the script.
    variables = {"HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": 0}
    report, output = estimate_json("--gpu H100 --world-size 8", PYTHON, JOBS / "hub_trainer.py", **variables)

    assert files_in(tmp_path) == before
    assert "stopped before saving out." in guard_notes(report)
    assert report["model"]["parameters"] == int(re.search(r"parameters (\d+)", output)[1])
    assert report["parallelism"]["shard"] == 8

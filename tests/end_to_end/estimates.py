"""Holds `fastmon estimate` against the whole job that a case has just run."""

import json

from end_to_end.running import CARDS
from estimate.running import estimate_json
from support.paths import JOBS, PYTHON

# With the ranks that an estimate should run: the first of each pipeline stage.
ESTIMATED = {
    "ddp-views": [0],
    "fsdp2-uneven": [0],
    "dp-tp-pp": [0, 4],
    "recomputed-whole": [0],
    "compiled": [0],
    "precisions": [0],
}


def assert_estimate_agrees(case, folder):
    script, *arguments = case.command.split()
    options = ["--gpu", CARDS[case.capability], *(["--world-size", str(case.gpus)] if case.gpus > 1 else [])]
    variables = {"OMP_NUM_THREADS": 1, "TORCHINDUCTOR_COMPILE_THREADS": 1, **case.environment}
    report, _ = estimate_json(options, PYTHON, JOBS / script, *arguments, **variables)
    whole = {rank: json.loads((folder / f"rank{rank}.json").read_text()) for rank in ESTIMATED[case.name]}
    assert [rank["rank"] for rank in report["ranks"]] == list(whole)
    for rank, facts in zip(report["ranks"], whole.values(), strict=True):
        assert rank["memory"]["peak_allocated_bytes"] == facts["peak_allocated_bytes"], rank["rank"]
    if case.gpus > 1:
        assert report["model"]["parameters"] == whole[0]["models"][0]["parameters"]
        assert report["model"]["exact"] or "--tied" in arguments

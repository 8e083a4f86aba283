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
        excess = rank["memory"]["peak_allocated_bytes"] - facts["peak_allocated_bytes"]
        if "ddp" in case.name:
            # Whether its first bucket lives into the second step depends on when NCCL's watchdog looks.
            assert rank["steps"][0]["peak_allocated_bytes"] == facts["first_peak_bytes"]
            assert abs(excess) < 1.1 * facts["gradient_bytes"], excess
        else:
            assert excess == 0, (rank["rank"], excess)
    if case.gpus > 1:
        counted, true = report["model"]["parameters"], whole[0]["models"][0]["parameters"]
        assert abs(counted - true) < true / 10_000, (counted, true)

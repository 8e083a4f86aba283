"""Which traces make one run, under each launcher."""

import json
import os
import subprocess
import sys

import pytest
from support.paths import FASTMON
from support.shim_runs import SCENARIO, run, traces_in

JOB = [SCENARIO, "launches"]
RENDEZVOUS = {"MASTER_ADDR": "node0", "MASTER_PORT": 29500}


def launch(folder, node, nodes, per_node=2, attempts=1, **variables):
    """Starts one node's ranks as torchrun does, through a wrapper script."""
    launcher = f"""
import os, subprocess
for attempt in range({attempts}):
    for local in range({per_node}):
        own = dict(RANK={node * per_node} + local, LOCAL_RANK=local, TORCHELASTIC_RESTART_COUNT=attempt,
                   GROUP_RANK={node}, WORLD_SIZE={nodes * per_node}, LOCAL_WORLD_SIZE={per_node})
        environment = os.environ | {{name: str(value) for name, value in own.items()}}
        subprocess.run("{SCENARIO} launches; true", shell=True, env=environment)
"""
    run(folder, [sys.executable, "-c", launcher], **RENDEZVOUS | {"TORCHELASTIC_RUN_ID": "none"} | variables)


def ranks_by_run(folder):
    runs = {}
    for trace in traces_in(folder):
        runs.setdefault(trace.header["run"], []).append(trace.header.get("rank"))
    return [sorted(ranks) for ranks in runs.values()]


def test_jobs_of_one_preloaded_shell_are_apart(tmp_path):
    shell = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_PTY_PORT": 1}
    run(tmp_path, ["sh", "-c", f"{SCENARIO} launches; {SCENARIO} launches; true"], **shell | RENDEZVOUS)
    assert ranks_by_run(tmp_path) == [[None], [None]]
    assert len(list((tmp_path / "fastmon-traces").glob("[!.]*"))) == 2


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(
    "variables",
    [{}, {"TORCHELASTIC_RUN_ID": "my/job"}, {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}, {"FASTMON_DIR": "one"}],
)
def test_each_job_is_one_run_whatever_its_nodes(tmp_path, nodes, variables):
    for order in (range(nodes), reversed(range(nodes))):
        for node in order:
            launch(tmp_path, node, nodes, **variables)
    assert ranks_by_run(tmp_path) == [list(range(2 * nodes))] * 2
    assert len({trace.path.parent for trace in traces_in(tmp_path)}) == (
        1 if "FASTMON_DIR" in variables else 2
    )


def test_jobs_stay_apart_in_a_folder_where_another_user_came_first(tmp_path):
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    (tmp_path / ".runs").mkdir(0o555)
    if subprocess.run([*as_a_user, "sh", "-c", "! mkdir .runs/tried"], cwd=tmp_path).returncode != 0:
        pytest.skip("root cannot give up its right to write anywhere")
    for _ in range(2):
        run(tmp_path, [*as_a_user, *JOB], RANK=0, WORLD_SIZE=2, FASTMON_DIR=tmp_path, **RENDEZVOUS)
    assert ranks_by_run(tmp_path) == [[0], [0]]


def test_restarts_are_attempts_of_one_run(tmp_path):
    for node in range(2):
        launch(tmp_path, node, 2, per_node=1, attempts=2)
    assert ranks_by_run(tmp_path) == [[0, 0, 1, 1]]
    assert sorted(trace.header.get("attempt", 0) for trace in traces_in(tmp_path)) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("rank_variable", "variables"),
    [
        (
            "SLURM_PROCID",
            {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 1, "SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 2},
        ),
        ("OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": "prterun-a-1@1"}),
        ("RANK", {"WORLD_SIZE": 2, **RENDEZVOUS}),
        (
            "RANK",
            {"WORLD_SIZE": 2, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 1, "SLURM_PROCID": 0, "SLURM_NTASKS": 1},
        ),
        ("PMI_RANK", {"PMI_SIZE": 2, "FASTMON_RUN_ID": "../chosen name"}),
    ],
)
def test_ranks_come_from_the_innermost_launcher(tmp_path, rank_variable, variables):
    for rank in range(2):
        run(tmp_path, JOB, **variables, **{rank_variable: rank})
    assert ranks_by_run(tmp_path) == [[0, 1]]
    assert {trace.path.parent.parent.name for trace in traces_in(tmp_path)} == {"fastmon-traces"}
    assert {trace.header["world_size"] for trace in traces_in(tmp_path)} == {2}


@pytest.mark.parametrize(
    ("scenario", "devices"), [("steps_on_forked_ranks", [0, 1, 2]), ("steps_on_two_devices", [5, 2])]
)
def test_the_report_takes_ranks_from_nccl_where_nothing_else_tells(tmp_path, scenario, devices):
    traces = run(tmp_path, [SCENARIO, scenario, 8]).traces
    report = json.loads(run(tmp_path, [FASTMON, "report", "--json"], shim=False).output)
    uuids = {device.get("dev", 0): device["uuid"] for trace in traces for device in trace.all("device")}
    assert report["world_size"] == len(devices)
    for rank, device in zip(report["ranks"], devices, strict=True):
        assert uuids[device] in json.dumps(rank)

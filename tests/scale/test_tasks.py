"""`fastmon report` under Open MPI, and as srun would start it, against the same command run alone."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from closed_source.trainer_runs import NULL_LIBRARIES, train
from support.paths import FASTMON, PYTHON
from support.shim_runs import environment, open_files, wait_until

RANKS = 4
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
OWN_DISK = "cd disk$OMPI_COMM_WORLD_RANK; "


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    train(folder, "shared", f"ranks={RANKS} steps=12", LD_LIBRARY_PATH=NULL_LIBRARIES)
    return next((folder / "fastmon-traces").glob("[!.]*"))


def run(command, folder=None, **variables):
    variables = environment(shim=False, **AS_ROOT, **{"FASTMON_GATHER_WAIT": 60} | variables)
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=200)


def alone(*arguments):
    return subprocess.check_output([FASTMON, "report", *arguments], env=environment(shim=False), text=True)


def mpirun(tasks, *command, folder=None, **variables):
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    # An mpirun that ends removes the session folder that another, just starting, shares with it.
    with tempfile.TemporaryDirectory() as sessions:
        return run([*launcher, "-n", str(tasks), *command], folder, TMPDIR=sessions, **variables)


def script(tasks, text, folder=None, **variables):
    return mpirun(tasks, "sh", "-c", text, FASTMON, folder=folder, **variables)


def spread(traces, folder, disks):
    """Gives each disk the ranks listed for it, under names that recur on the others."""
    for disk, ranks in enumerate(disks):
        (folder / f"disk{disk}").mkdir()
        for place, rank in enumerate(ranks):
            (folder / f"disk{disk}/traces").mkdir(exist_ok=True)
            shutil.copy(
                next(traces.glob(f"*rank{rank}-*.jsonl"), sorted(traces.glob("*.jsonl"))[rank]),
                folder / f"disk{disk}/traces/{place}.jsonl",
            )


def without_paths(text):
    report = json.loads(text)
    for rank in report["ranks"]:
        del rank["path"]
    return report


@pytest.mark.parametrize("tasks", [1, 3, RANKS + 2])
@pytest.mark.parametrize("flag", ["--json", "--details"])
def test_a_shared_disk_gives_the_identical_report_once(traces, tasks, flag):
    done = mpirun(tasks, FASTMON, "report", traces, flag)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == alone(traces, flag)


def test_profiler_traces_of_real_gpus(shared_traces):
    folder = shared_traces / "nanogpt-h100-8rank"
    assert mpirun(3, FASTMON, "report", folder, "--json").stdout == alone(folder, "--json")


def test_each_nodes_own_disk_with_two_tasks_on_one_and_none_of_the_files_on_another(traces, tmp_path):
    spread(traces, tmp_path, [[], [0, 1], [2, 3]])
    (tmp_path / "disk3").symlink_to("disk1")
    done = script(4, OWN_DISK + "$0 report traces --json", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert without_paths(done.stdout) == without_paths(alone(traces, "--json"))


def test_a_path_that_no_task_has_is_refused_once(tmp_path):
    done = mpirun(3, FASTMON, "report", tmp_path / "absent")
    assert done.returncode == 2
    assert done.stderr.count("no such file or folder") == 1


def test_two_reports_in_one_script(traces):
    done = script(3, f"$0 report {traces} && $0 report {traces} --json")
    assert done.stdout == alone(traces) + alone(traces, "--json")


@pytest.mark.parametrize("only", [0, 2])
def test_a_report_in_one_task_does_not_hang(traces, only):
    text = f"[ $OMPI_COMM_WORLD_RANK != {only} ] || $0 report {traces}"
    done = script(3, text, FASTMON_GATHER_WAIT=0.2)
    assert (done.returncode, done.stdout) == (0, alone(traces))
    assert "2 of the job's 3 tasks did not join" in done.stderr


def test_a_trainers_own_call_and_alone_wait_for_nobody(traces):
    call = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    for command in f"{PYTHON} -c '{call}' $0 report {traces}", f"$0 report {traces} --alone":
        done = script(2, f"[ $OMPI_COMM_WORLD_RANK = 1 ] || {command}")
        assert (done.returncode, done.stdout, done.stderr) == (0, alone(traces), "")


def test_a_batch_script_waits_for_nobody(traces):
    done = run([FASTMON, "report", traces], SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_NTASKS=64)
    assert (done.stdout, done.stderr) == (alone(traces), "")


class Step:
    """Starts tasks with srun's variables. They meet over TCP, as those of several nodes do."""

    def __init__(self, tasks):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = probe.getsockname()
        address = f"127.0.0.1:{self.address[1]}"
        self.variables = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": tasks}
        self.variables |= {"FASTMON_GATHER_ADDRESS": address, "FASTMON_GATHER_WAIT": 60}
        self.tasks = []

    def start(self, index, path, folder=None, **variables):
        variables = environment(shim=False, **self.variables | {"SLURM_PROCID": index} | variables)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.tasks.append(
            subprocess.Popen([FASTMON, "report", path, "--json"], cwd=folder, env=variables, **pipes)
        )
        return self.tasks[-1]


@pytest.fixture
def step():
    started = Step(3)
    yield started
    for task in started.tasks:
        task.kill()
        task.communicate()


def wait_until_joined(leader, member):
    """The leader then has a socket beside the one that listens, and the member is asleep on its own."""

    def sleeps_in(task):
        return Path(f"/proc/{task.pid}/wchan").read_text()

    def joined():
        return (
            sum("socket:" in link for link in open_files(leader)) == 2
            and "poll" in sleeps_in(leader)
            and sleeps_in(member) in ("wait_woken", "sk_wait_data")
        )

    wait_until(joined)


def test_others_read_the_files_of_a_task_that_is_killed(traces, step):
    leader, victim = step.start(0, traces), step.start(1, traces)
    wait_until_joined(leader, victim)
    victim.kill()
    victim.wait()
    last = step.start(2, traces)
    output, errors = leader.communicate(timeout=100)
    assert (leader.returncode, output) == (0, alone(traces, "--json"))
    assert "Task 1 failed" in errors
    assert (last.communicate(timeout=100), last.returncode) == (("", ""), 0)


def test_the_ranks_on_a_failed_tasks_own_disk_are_missing(traces, step, tmp_path):
    spread(traces, tmp_path, [[0], [1, 2], [3]])
    leader, victim = (step.start(task, "traces", tmp_path / f"disk{task}") for task in range(2))
    wait_until_joined(leader, victim)
    victim.kill()
    victim.wait()
    step.start(2, "traces", tmp_path / "disk2")
    report = json.loads(leader.communicate(timeout=100)[0])
    assert len(report["ranks"]) == 2
    assert "missing_ranks" in [warning["code"] for warning in report["warnings"]]


def test_stray_connections_hold_up_no_task(traces, step):
    leader = step.start(0, traces, FASTMON_GATHER_WAIT=3600)
    with contextlib.ExitStack() as strays:

        def call(words):
            with contextlib.suppress(ConnectionRefusedError):
                strays.enter_context(socket.create_connection(step.address)).sendall(words)
                return True

        for words in [b"", b"\x10", bytes(4096), b"GET / HTTP/1.1\r\nHost: node\r\n\r\n"]:
            wait_until(lambda words=words: call(words))
        for task in (1, 2):
            step.start(task, traces)
        assert leader.communicate(timeout=100) == (alone(traces, "--json"), "")


def test_without_task_0_one_of_the_others_prints(traces, step):
    tasks = [step.start(task, traces, FASTMON_GATHER_WAIT=2) for task in (1, 2)]
    # Either may print, and the other waits for it, so both pipes are read at once.
    with ThreadPoolExecutor() as readers:
        outputs = sorted(readers.map(lambda task: task.communicate(timeout=100)[0], tasks))
    assert outputs == ["", alone(traces, "--json")]


def test_the_binary_needs_no_mpi():
    assert "mpi" not in subprocess.check_output(["ldd", FASTMON], text=True).lower()

"""`fastmon reduce` and `fastmon report` under Open MPI, against a report on one machine."""

import json
import subprocess
import tempfile

import pytest
from scale.nodes import RANKS, fastmon, figures, printed, ranks_in, spread, start_together, warnings_of
from support.paths import FASTMON, PYTHON, ROOT
from support.shim_runs import environment

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
TASK = "$OMPI_COMM_WORLD_RANK"
OWN_DISK = f"cd disk{TASK}; "


def mpirun(tasks, script, folder=None, flags=()):
    """The script has the command as $0."""
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo", *flags]
    # An mpirun that ends removes the session folder that another, just starting, shares with it.
    with tempfile.TemporaryDirectory() as sessions:
        return subprocess.run(
            [*launcher, "-n", str(tasks), "sh", "-c", script, FASTMON],
            cwd=folder,
            env=environment(shim=False, TMPDIR=sessions, **AS_ROOT),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )


@pytest.mark.parametrize("flags", [[], ["--tag-output", "--timestamp-output"]], ids=["plain", "labelled"])
def test_a_shared_folder_gives_the_identical_report(traces, flags):
    done = mpirun(RANKS + 1, f"$0 reduce {traces}", flags=flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert printed("report", "-", "--json", text=done.stdout) == printed("report", traces, "--json")


def reduced_by_each(tasks, script, folder):
    assert mpirun(tasks, f"{start_together(tasks)}({script}) >out{TASK}", folder).returncode == 0
    return [(folder / f"out{task}").read_text() for task in range(tasks)]


def test_each_trace_is_reduced_once_on_every_disk_however_many_tasks_see_it(traces, tmp_path):
    spread(traces, tmp_path, {"disk0": [], "disk1": [0, 1, 2], "disk2": [3]})
    (tmp_path / "disk3").symlink_to("disk1")
    outputs = reduced_by_each(4, OWN_DISK + "$0 reduce traces", tmp_path)
    assert figures(text="".join(outputs)) == figures(traces)
    assert sum(len(ranks_in(output)) for output in outputs) == RANKS


def test_a_whole_job_on_one_tasks_disk_is_not_taken_for_a_shared_folder(traces, tmp_path):
    spread(traces, tmp_path, {"disk0": [], "disk1": range(RANKS), "disk2": []})
    assert figures(text=mpirun(3, OWN_DISK + "$0 reduce traces", tmp_path).stdout) == figures(traces)


def test_the_others_do_the_share_of_a_task_that_never_comes(traces):
    report = figures(text=mpirun(3, f"[ {TASK} = 1 ] || $0 reduce {traces}").stdout)
    assert len(report["ranks"]) == RANKS
    assert "Nothing came from task 1 of 3" in warnings_of(report)["missing_nodes"]


def test_a_task_past_the_last_share_stands_in_for_all(traces):
    text = printed("reduce", traces, OMPI_COMM_WORLD_RANK=700, OMPI_COMM_WORLD_SIZE=1000)
    assert ranks_in(text) == list(range(RANKS))


def test_a_path_that_no_task_has_is_refused_by_the_report(tmp_path):
    done = mpirun(3, f"$0 reduce {tmp_path}/absent")
    refused = fastmon("report", "-", text=done.stdout)
    assert (done.returncode, refused.returncode, refused.stderr.count("no such file or folder")) == (0, 2, 1)


def test_a_plain_report_on_a_shared_folder_is_printed_once(traces, tmp_path):
    done = mpirun(3, f"{start_together(3)}$0 report {traces}", tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, printed("report", traces), "")


def test_a_plain_report_refuses_traces_that_do_not_state_the_jobs_size(tmp_path):
    trace = json.loads((ROOT / "tests/read/samples/torch.json").read_text())
    del trace["distributedInfo"]
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    done = mpirun(2, "$0 report trace.json", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "fastmon reduce PATH | fastmon report -" in done.stderr


def test_a_trainers_own_call_and_alone_report_what_the_task_sees(traces, tmp_path):
    spread(traces, tmp_path, {"disk": [0]})
    call = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    for command in f"{PYTHON} -c '{call}' $0 report disk", "$0 report disk --alone":
        done = mpirun(2, f"[ {TASK} = 0 ] || {command}", tmp_path)
        assert (done.returncode, done.stdout) == (0, printed("report", "disk", folder=tmp_path))

"""What the tests of `fastmon reduce` share: a job's traces, and nodes' own disks to put them on."""

import json
import shutil
import subprocess

from closed_source.trainer_runs import NULL_LIBRARIES, train
from support.paths import FASTMON
from support.shim_runs import environment

RANKS = 4


def record(folder):
    train(folder, "shared", f"ranks={RANKS} steps=12", LD_LIBRARY_PATH=NULL_LIBRARIES)
    return next((folder / "fastmon-traces").glob("[!.]*"))


def fastmon(*arguments, text=None, folder=None, **variables):
    return subprocess.run(
        [FASTMON, *arguments],
        input=text,
        cwd=folder,
        env=environment(shim=False, **variables),
        capture_output=True,
        text=True,
        timeout=120,
    )


def printed(*arguments, **options):
    done = fastmon(*arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def figures(*paths, text=None):
    """The report, less the traces' paths. Without a path, of the text as the standard input."""
    report = json.loads(printed("report", "--json", *(paths or ["-"]), text=text))
    for rank in report["ranks"]:
        del rank["path"]
    return report


def warnings_of(report):
    return {warning["code"]: warning["message"] for warning in report["warnings"]}


def spread(traces, folder, disks):
    """Gives each disk the ranks listed for it, under names that recur on the others."""
    paths = {rank["rank"]: rank["path"] for rank in json.loads(printed("report", "--json", traces))["ranks"]}
    for disk, ranks in disks.items():
        (folder / disk).mkdir()
        for place, rank in enumerate(ranks):
            (folder / disk / "traces").mkdir(exist_ok=True)
            shutil.copy(paths[rank], folder / disk / f"traces/{place}.jsonl")


def ranks_in(output):
    """Those in one task's output."""
    done = fastmon("report", "--json", "-", text=output)
    return [rank["rank"] for rank in json.loads(done.stdout)["ranks"]] if done.stdout else []


def start_together(tasks):
    """Shell words that wait for all tasks, since a loaded machine may start them far apart."""
    arrive = "mktemp started.XXXXXX >/dev/null"
    return f"{arrive}; until [ $(ls started.* | wc -l) = {tasks} ]; do sleep 0.05; done; "

"""The metrics, through promtool, and through a node exporter into Prometheus."""

import contextlib
import json
import signal
import socket
import subprocess

import pytest
from support.paths import FASTMON, ROOT
from support.shim_runs import wait_until
from views import made_up_run as made

PROGRAMS = ROOT / "build/unpacked/usr/bin"
HOSTILE = 'a"} 1\\\nfastmon_up{b="'


def promtool(*words, **options):
    return subprocess.run(
        [PROGRAMS / "promtool", *words], capture_output=True, text=True, timeout=60, **options
    )


def two_free_addresses():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in (one, other)]


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **{"stderr": subprocess.DEVNULL} | options) as process:
        try:
            yield process
        finally:
            process.kill()


def accepted_metrics(traces):
    text = made.fastmon("export", traces, "--format", "prometheus", "--output", "-", check=True).stdout
    checked = promtool("check", "metrics", input=text)
    assert checked.returncode == 0, checked.stderr
    return text


def test_promtool_accepts_bounds_and_hostile_labels(tmp_path):
    header = {"host": HOSTILE, "run": HOSTILE, "modelled": True, "world_size": 3}
    text = accepted_metrics(made.write_run(tmp_path, shapeless=True, header=lambda _: header))
    (mfu,) = (line for line in text.splitlines() if line.startswith("fastmon_mfu_ratio"))
    assert 'timing="modelled",certainty="lower_bound"' in mfu
    assert 'code="missing_ranks"' in text
    assert "\nfastmon_up" not in text and "fastmon_tokens_per_second" not in text


@pytest.mark.parametrize("name", ["bert-small-h100-inference", "nsys-h100-fsdp-a"])
def test_promtool_accepts_profilers_traces(shared_traces, name):
    assert "fastmon_rank_info" in accepted_metrics(shared_traces / name)


def test_prometheus_follows_a_run_through_a_node_exporter(tmp_path):
    (exporter, server), run, texts = two_free_addresses(), tmp_path / "run", tmp_path / "texts"
    texts.mkdir()
    scrape = {"job_name": "node", "scrape_interval": "300ms", "static_configs": [{"targets": [exporter]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    collect = [
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={texts}",
    ]
    follow = [FASTMON, "export", run, "--format=prometheus", "--output", texts / "job.prom", "--follow"]

    def query(expression):
        answer = promtool("query", "instant", "-o", "json", f"http://{server}", expression).stdout
        return [(sample["metric"], float(sample["value"][1])) for sample in json.loads(answer or "[]")]

    def await_answer(expression, samples):
        """A scrape that takes too long leaves none until the next."""
        answers = []
        wait_until(lambda: answers.append(query(expression)) or len(answers[-1]) == samples, 0.5)
        return answers[-1]

    with (
        running(PROGRAMS / "prometheus-node-exporter", f"--web.listen-address={exporter}", *collect),
        running(
            PROGRAMS / "prometheus",
            f"--web.listen-address={server}",
            f"--config.file={tmp_path}/prometheus.yml",
            f"--storage.tsdb.path={tmp_path}/data",
        ),
        running(*follow, "--interval=0.1", stderr=subprocess.PIPE, text=True) as following,
    ):
        assert "Waiting for traces" in following.stderr.readline()
        for steps in (8, 12):
            made.write_run(run, steps=steps, header=lambda _: {"host": HOSTILE})
            await_answer(f"fastmon_rank_steps_total == {steps}", 2)
        assert [value for _, value in await_answer("node_textfile_scrape_error", 1)] == [0]
        ((labels, mfu),) = await_answer('fastmon_rank_recent_mfu_ratio{rank="1"}', 1)
        assert mfu == pytest.approx(made.MFU)
        assert (labels["host"], labels["certainty"]) == (HOSTILE.replace("\n", " "), "exact")
        following.send_signal(signal.SIGTERM)
        assert following.wait(60) == 0
    assert [path.name for path in texts.iterdir()] == ["job.prom"]

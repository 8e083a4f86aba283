"""A stripped trainer, with its libraries shared, hidden inside it, or reached through handles."""

import os
import shutil
import subprocess

import pytest
from closed_source.trainer_runs import NULL_LIBRARIES, PROGRAMS, disagreements, train


@pytest.fixture
def trainer(tmp_path):
    def run(build, options, **variables):
        defaults = {"LD_LIBRARY_PATH": NULL_LIBRARIES, "TMPDIR": tmp_path, "HOME": tmp_path}
        defaults |= {"FASTMON_CUBLAS_LOG": int(build == "static")}
        return train(tmp_path, build, options, **defaults | variables)

    return run


def warnings_of(report):
    return [warning["code"] for warning in report["warnings"]]


def test_the_builds_give_nothing_away():
    for build in "static", "dlsym":
        symbols = subprocess.run(["nm", "-D", PROGRAMS / f"trainer_{build}"], capture_output=True, text=True)
        assert "dlopen" in symbols.stdout
        assert not any(library in symbols.stdout for library in ["cuda", "cublas", "nccl"])
    assert subprocess.run(["nm", PROGRAMS / "trainer_shared"], capture_output=True).stdout == b""


@pytest.mark.parametrize("build", ["shared", "static", "dlsym"])
@pytest.mark.parametrize(
    "options",
    [
        "ranks=2",
        "arena=0 tied=1 per_tensor=1 layers=1",
        "ranks=3 arena=2 micro_batches=3",
        "evaluate_every=3 steps=9",
        "evaluate_every=4 steps=8 micro_batches=2 tied=1",
    ],
)
def test_finds_what_the_trainer_says(trainer, build, options):
    job, report, facts = trainer(build, options)
    assert disagreements(report, facts) == []
    assert report["model"]["method"] and report["model"]["caveats"]["parameters"]["certainty"] == "estimate"
    assert warnings_of(report) == (["cublas_log"] if build == "static" else [])
    # Its kernels are named k0, k1 and so on, so any of them might multiply.
    certainty = "estimate" if build == "static" else "lower_bound"
    assert {step["flops"]["certainty"] for step in report["ranks"][0]["steps"]} == {certainty}
    assert any(text.startswith("Model size: ~") for _, text in job.logged("info"))


def test_a_static_cublas_has_no_flops_until_the_user_asks(trainer):
    _, report, facts = trainer("static", "ranks=2", FASTMON_CUBLAS_LOG=0)
    assert [step["flops"]["gemm"] for step in report["ranks"][0]["steps"]] == [None] * facts[0]["steps"]
    assert "FASTMON_CUBLAS_LOG=1" in report["summary"]["caveats"]["mfu"]["reason"]
    assert report["model"]["parameters"] == facts[0]["parameters"]


def test_the_log_adds_nothing_to_wrapped_calls_and_leaves_no_file(trainer, tmp_path):
    _, report, facts = trainer("shared", "steps=80", FASTMON_CUBLAS_LOG=1)
    assert (disagreements(report, facts), warnings_of(report)) == ([], [])
    assert list((tmp_path / f"fastmon-{os.geteuid()}").iterdir()) == []


def test_the_users_own_log_is_left_alone(trainer, tmp_path):
    log = tmp_path / "own.log"
    _, report, _ = trainer("static", "", CUBLASLT_LOG_MASK=2, CUBLASLT_LOG_FILE=log)
    assert "Adesc" in log.read_text()
    assert warnings_of(report) == ["no_cublas_log"]


def test_the_log_goes_to_no_folder_that_others_can_write(trainer, tmp_path):
    folder = tmp_path / f"fastmon-{os.geteuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    _, report, _ = trainer("static", "")
    assert (warnings_of(report), list(folder.iterdir())) == (["no_cublas_log"], [])


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_each_version_of_the_plugin_gives_collectives_ahead_of_their_kernels(trainer, version):
    job, _, facts = trainer("static", "ranks=2", NULLGPU_QUIRKS=f"nccl_plugin_version={version}")
    assert len({trace.all("communicator")[0]["hash"] for trace in job.traces}) == 1
    for trace in job.traces:
        collectives, launches = trace.all("collective"), trace.launches("nccl")
        assert [(call["kind"], call["type"], call["count"]) for call in collectives] == [
            ("all_reduce", "fp32", facts[0]["parameters"])
        ] * facts[0]["steps"]
        for call, launch in zip(collectives, launches, strict=True):
            assert call["call"] == launch["call"] and trace.records.index(call) < trace.records.index(launch)


@pytest.mark.parametrize("way", ["variable", "default name", "configuration file"])
def test_the_users_own_plugin_is_never_replaced(trainer, tmp_path, way):
    plugin = PROGRAMS / "libother_plugin.so"
    variables = {"LD_LIBRARY_PATH": f"{NULL_LIBRARIES}:{tmp_path}"}
    if way == "variable":
        variables["NCCL_PROFILER_PLUGIN"] = plugin
    elif way == "default name":
        shutil.copy(plugin, tmp_path / "libnccl-profiler.so")
    else:
        (tmp_path / ".nccl.conf").write_text(f"NCCL_DEBUG=WARN\nNCCL_PROFILER_PLUGIN={plugin}\n")
    job, _, _ = trainer("static", "ranks=2", **variables)
    assert [trace.all("communicator") for trace in job.traces] == [[], []]
    # The null GPU reads no configuration file.
    assert ("the user's plugin runs" in job.output) == (way != "configuration file")


def test_a_profiler_inside_the_network_plugin_is_not_displaced(trainer):
    job, _, _ = trainer("static", "ranks=2", NCCL_NET_PLUGIN=PROGRAMS / "libother_plugin.so")
    assert [trace.all("communicator") for trace in job.traces] == [[], []]

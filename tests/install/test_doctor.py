"""Stages each fault on the null GPU, and reads programs whose linkage is known from their build."""

import re
import subprocess

import pytest
from support.paths import A100, FASTMON, NULLGPU, PYTHON, ROOT, SHIM
from support.shim_runs import environment

TRAINERS = ROOT / "build/tests/closed_source"


def doctor(folder, *words, card=A100, **variables):
    """The exit code, and each check's mark and text by its subject."""
    command = [NULLGPU, card] if card else []
    done = subprocess.run(
        [*command, FASTMON, "doctor", *words],
        cwd=folder,
        env=environment(False, **variables),
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    checks = re.findall(r"^(ok|limited|FAULT) +([^:]+):(.*(?:\n {8}.*)*)", done.stdout, re.MULTILINE)
    return done.returncode, {subject: (mark, " ".join(text.split())) for mark, subject, text in checks}


@pytest.mark.parametrize("preload", ["", SHIM])
def test_a_sound_machine_passes_and_is_left_as_it_was(tmp_path, preload):
    code, checks = doctor(tmp_path, LD_PRELOAD=preload)
    assert code == 0
    assert {subject: mark for subject, (mark, _) in checks.items()} == dict.fromkeys(
        ["Shim", "Driver", "CUPTI", "Profilers", "Peak", "Traces"], "ok"
    )
    assert "modelled" in checks["Driver"][1]
    assert f"8 × {A100}, 312 TFLOP/s in bf16" in checks["Peak"][1]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("variables", "subject", "remedy"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, "Driver", "Check CUDA_VISIBLE_DEVICES"),
        ({"FASTMON_CUPTI": "/nowhere/libcupti.so"}, "CUPTI", "fastmon[cu12]"),
        ({"NULLGPU_QUIRKS": "subscribe_error=15"}, "CUPTI", "FASTMON_CUPTI"),
        ({"NULLGPU_QUIRKS": "subscribe_error=39"}, "Profilers", "Run outside Nsight"),
        ({"FASTMON_DISABLE": "1"}, "Traces", "Unset it"),
        ({"CUDA_INJECTION64_PATH": "/opt/nsys/libToolsInjection64.so"}, "Profilers", "unset CUDA_INJECTION"),
        ({"FASTMON_DIR": "/proc/version/traces"}, "Traces", "Set FASTMON_DIR"),
    ],
)
def test_a_fault_gets_its_remedy(tmp_path, variables, subject, remedy):
    code, checks = doctor(tmp_path, **variables)
    assert code == 1
    assert [name for name, (mark, _) in checks.items() if mark == "FAULT"] == [subject]
    assert remedy in checks[subject][1]


@pytest.mark.parametrize(
    ("version", "release", "faults"),
    [(22, "12.4", 5), (130001, "13.0 Update 1", 2), (130501, "13.5 Update 1", 0)],
)
def test_cuptis_release_is_given_with_its_known_faults(tmp_path, version, release, faults):
    code, checks = doctor(tmp_path, NULLGPU_QUIRKS=f"cupti_version={version}")
    assert code == 0
    assert f"release {release}" in checks["CUPTI"][1]
    assert checks["CUPTI"][1].count("Before 13.") == faults


def test_a_missing_driver_is_a_fault(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # It hides a real one.
    code, checks = doctor(tmp_path, card=None, LD_LIBRARY_PATH=tmp_path)
    assert (code, checks["Driver"][0]) == (1, "FAULT")
    assert "--gpus" in checks["Driver"][1]


def test_limits_are_not_faults(tmp_path):
    code, checks = doctor(tmp_path, card="NVIDIA H20", FASTMON_DISK_BUDGET_MB=10**9)
    assert (code, checks["Peak"][0], checks["Traces"][0]) == (0, "limited", "limited")
    assert "--peak-tflops" in checks["Peak"][1]


@pytest.mark.parametrize(
    ("build", "flops", "collectives"),
    [
        ("shared", "exact for what cuBLAS multiplies: cuBLAS is a shared", "NCCL is a shared"),
        ("dlsym", "exact for what cuBLAS multiplies: cuBLAS is loaded at run time", "NCCL is loaded"),
        ("static", "FASTMON_CUBLAS_LOG=1", "profiler plugin"),
    ],
)
def test_linkage_tells_the_figures(tmp_path, build, flops, collectives):
    code, checks = doctor(tmp_path, TRAINERS / f"trainer_{build}")
    assert code == 0
    assert flops in checks["FLOPs and MFU"][1]
    assert collectives in checks["Collectives"][1]
    assert "estimate" in checks["Model size"][1]


def test_programs_that_show_no_cuda(tmp_path):
    assert "no use of CUDA" in doctor(tmp_path, "true")[1]["Linkage"][1]
    assert "PyTorch gives every figure" in doctor(tmp_path, PYTHON)[1]["Linkage"][1]


def test_a_program_is_read_and_never_run(tmp_path):
    program = tmp_path / "$(touch ran) x"
    program.write_bytes((TRAINERS / "trainer_shared").read_bytes())
    _, checks = doctor(tmp_path, program, card=None)
    assert "cuBLAS is a shared" in checks["FLOPs and MFU"][1]
    assert list(tmp_path.iterdir()) == [program]

    program.write_bytes(program.read_bytes()[:100])
    assert doctor(tmp_path, program)[1]["Linkage"][0] == "FAULT"


@pytest.mark.parametrize("name", ["absent", "notes.txt", "."])
def test_what_is_no_program_is_refused(tmp_path, name):
    (tmp_path / "notes.txt").write_text("hello")
    done = subprocess.run([FASTMON, "doctor", name], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert name in done.stderr

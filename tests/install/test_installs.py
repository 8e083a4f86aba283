"""Installs fastmon in each way outside the checkout, and trains there."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.paths import A100, PYTHON, ROOT
from support.shim_runs import environment

pytestmark = pytest.mark.installs

UV = ROOT / ".venv/bin/uv"
GLIBC = ROOT / "build-package/glibc"
PARAMETERS = 64 * 128 + 128 + 128 * 10 + 10
TRAIN = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(6):
    model(torch.ones(32, 64, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def call(*words, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, words)), cwd=cwd, env=environment(False, **variables), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_install(prefix, folder):
    fastmon = prefix / "bin/fastmon"
    shim = call(fastmon, "lib").strip()
    assert Path(shim) == prefix / "lib/libfastmon.so"
    (folder / "train.py").write_text(TRAIN)
    call(fastmon, "nullgpu", A100, "--", PYTHON, "train.py", cwd=folder, LD_PRELOAD=shim)
    report = json.loads(call(fastmon, "report", "--json", cwd=folder))
    assert (report["model"]["parameters"], len(report["ranks"][0]["steps"])) == (PARAMETERS, 6)


def new_environment(folder):
    call(UV, "venv", "--quiet", "--python", sys.executable, folder)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The wheel and the tarball."""
    if not shutil.which("micromamba") and not os.environ.get("FASTMON_SYSROOT"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("a release needs micromamba")
    sysroot = os.environ.get("FASTMON_SYSROOT", "")
    printed = call(ROOT / "scripts/package", tmp_path_factory.mktemp("dist"), FASTMON_SYSROOT=sysroot)
    return [Path(line) for line in printed.splitlines()]


def pip_install(python, requirement):
    call(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", requirement)


def test_the_wheel_is_for_any_python_and_glibc_2_28(release):
    wheel, _ = release
    assert "-py3-none-manylinux_2_28_" in wheel.name
    verdict = " ".join(call(ROOT / ".venv/bin/auditwheel", "show", wheel).split())
    assert any(f'platform tag: "manylinux_2_{minor}_' in verdict for minor in range(5, 29))
    assert "fastmon/py.typed" in zipfile.ZipFile(wheel).namelist()


def test_the_wheel_runs_the_main_job_and_an_estimate(release, tmp_path):
    prefix = tmp_path / "venv"
    python = new_environment(prefix)
    pip_install(python, release[0])
    fastmon = prefix / "bin/fastmon"
    assert str(ROOT) not in call("ldd", fastmon)

    shutil.copy(ROOT / "examples/train_gpt2.py", tmp_path)
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "train_gpt2.py"]
    call(fastmon, "run", "--", fastmon, "nullgpu", A100, "--", *torchrun, cwd=tmp_path)
    size = call(python, "-c", "import fastmon; print(fastmon.report()['model']['parameters'])", cwd=tmp_path)
    assert int(size) == 124439808

    (tmp_path / "train.py").write_text(TRAIN)
    estimate = call(fastmon, "estimate", "--gpu", "H100", "--json", "--", PYTHON, "train.py", cwd=tmp_path)
    assert json.loads(estimate)["model"]["parameters"] == PARAMETERS


@pytest.mark.parametrize(("extra", "library"), [("cu12", "libcupti.so.12"), ("cu13", "libcupti.so.13")])
def test_the_shim_finds_the_cupti_of_an_extra(release, tmp_path, extra, library):
    prefix = tmp_path / "venv"
    call(UV, "pip", "install", "--quiet", "--python", new_environment(prefix), f"{release[0]}[{extra}]")
    (installed,) = prefix.glob(f"lib/python*/site-packages/nvidia/*/lib/{library}")
    # The driver alone, as in a container without CUPTI. NVIDIA's is loaded, though it cannot work with it.
    start = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0); print(open('/proc/self/maps').read())"
    preload = f"{prefix}/lib/libfastmon.so:{prefix}/lib/nullgpu/libcuda.so.1"
    assert str(installed) in call(sys.executable, "-c", start, cwd=tmp_path, LD_PRELOAD=preload)


def test_the_tarball_runs_here_and_on_glibc_2_28(release, tmp_path):
    call("tar", "-xf", release[1], "-C", tmp_path)
    (prefix,) = tmp_path.iterdir()
    check_install(prefix, tmp_path)

    if not GLIBC.exists():
        return
    (old,) = GLIBC.glob("*/sysroot/lib64")
    loader = [old / "ld-2.28.so", "--inhibit-cache", "--library-path", f"{old}:{GLIBC}/lib"]
    everything = ":".join(map(str, [prefix / "lib/libfastmon.so", *prefix.glob("lib/nullgpu/*.so.*")]))
    # Only what the old loader starts takes these, and it binds every symbol at once.
    words = ["env", f"LD_PRELOAD={everything}", "LD_BIND_NOW=1", *loader, prefix / "bin/fastmon"]
    assert json.loads(call(*words, "report", "--json", cwd=tmp_path))["model"]["parameters"] == PARAMETERS
    archive = shutil.make_archive(tmp_path / "run", "zip", tmp_path / "fastmon-traces")
    assert json.loads(call(*words, "report", "--json", archive))["model"]["parameters"] == PARAMETERS
    refused = subprocess.run([*words, "report", tmp_path / "absent"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)  # An exception was caught.


def test_a_git_url_installs(tmp_path):
    # A repository of the files as they are now, committed or not.
    source = tmp_path / "source"
    for name in call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for words in ["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "all"]:
        call("git", *words, cwd=source)
    prefix = tmp_path / "venv"
    # uv builds as pip does, and has NVIDIA's packages at hand. With these compilers, ccache has the objects.
    words = [UV, "pip", "install", "--python", new_environment(prefix), f"git+file://{source}"]
    call(*words, CC="cc", CXX="c++")
    check_install(prefix, tmp_path)


def test_a_system_install_gives_the_bare_name(tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace is allowed here, and the test must not change this machine")
    (tmp_path / "train.py").write_text(TRAIN)
    script = """
        mkdir layers && mount -t tmpfs none layers
        for folder in /etc /usr/local /var/cache; do
          layer=$PWD/layers$folder && mkdir -p "$layer/new" "$layer/work"
          mount -t overlay none -o "lowerdir=$folder,upperdir=$layer/new,workdir=$layer/work" "$folder"
        done
        cmake --install "$1" --prefix /usr/local >&2
        LD_PRELOAD=libfastmon.so /usr/local/bin/fastmon nullgpu "$2" -- "$3" train.py
        /usr/local/bin/fastmon report --json
    """
    words = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", ROOT / "build", A100, PYTHON]
    assert json.loads(call(*words, cwd=tmp_path))["model"]["parameters"] == PARAMETERS

"""The folder from `scripts/check-gpu --pack`, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.paths import ROOT

pytestmark = pytest.mark.installs

IN_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
# What PyTorch's wheel leaves to the system.
FOR_PYTORCH = [
    "libdl.so.2",
    "libgcc_s.so.1",
    "libpthread.so.0",
    "librt.so.1",
    "libstdc++.so.6",
    "libutil.so.1",
]


def call(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    call(ROOT / "scripts/check-gpu", "--pack", folder / "before")
    return (folder / "before").rename(folder / "carried")


def fill_bare_root(root):
    """A shell and Python, with the libraries that they and PyTorch load. Gives the folders to mount."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    programs = [Path("/bin/sh"), python]
    listed = call("ldd", *programs, *library.glob("lib-dynload/*.so"))
    needed = {Path(path) for path in re.findall(r"(/\S+) \(0x", listed) if "sqlite" not in path}
    (system,) = {path.parent for path in needed if path.name == "libc.so.6"}
    for path in [*programs, *needed, *(system / name for name in FOR_PYTORCH)]:
        place = root / path.relative_to("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, place)
    link = Path(sys.executable)
    while link.is_symlink():
        link = link.parent / link.readlink()
        if not link.is_relative_to(sys.prefix) and link != python:
            (root / link.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            (root / link.relative_to("/")).symlink_to(python)
    return [library, sys.prefix, "/dev", "/proc", "/sys"]


def test_it_is_small_and_needs_no_more_than_glibc_2_28(packed):
    files = [path for path in packed.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 40 << 20
    if shutil.which("micromamba") or os.environ.get("FASTMON_SYSROOT"):
        binaries = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", call("objdump", "-p", *binaries)))) <= 28


def test_it_runs_where_none_of_the_builds_packages_are(packed, tmp_path):
    if subprocess.run([*IN_NAMESPACE, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace is allowed here")
    root = tmp_path / "root"
    mounts = [*fill_bare_root(root), packed]
    (root / "tmp").mkdir(exist_ok=True)
    script = """
        root=$1 packed=$2 python=$3 && shift 3
        for folder; do mkdir -p "$root$folder" && mount --rbind "$folder" "$root$folder"; done
        cp "$FROM_THE_BUILD" "$root/tmp/fastmon"
        chroot "$root" /tmp/fastmon --version || echo "the build's own command ends with $?"
        FASTMON_PYTHON=$python "$packed/bin/fastmon" nullgpu --unguarded H100 -- \\
          chroot "$root" "$packed/check-gpu" --output /tmp/output kill closed-shared
    """
    words = [*IN_NAMESPACE, "sh", "-ec", script, "sh", root, packed, sys.executable, *mounts]
    variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "USER": "nobody", "HOME": "/tmp"}
    printed = call(*words, env=variables | {"FROM_THE_BUILD": ROOT / "build/bin/fastmon"})
    assert "the build's own command ends with 127" in printed
    assert "\n2 ok\n" in printed
    assert list(root.glob("tmp/output/check-gpu.tar.*"))


@pytest.mark.slow
@pytest.mark.parametrize("cupti", [22, 130001, 130501], ids=["12.4", "13.0.85", "13.5"])
def test_it_runs_the_main_jobs_under_torchrun(packed, tmp_path, cupti):
    variables = {"FASTMON_PYTHON": sys.executable, "NULLGPU_QUIRKS": f"cupti_version={cupti}"}
    on_null_gpu = [packed / "bin/fastmon", "nullgpu", "--unguarded", "H100", "--"]
    cases = ["example-two-ranks", "trainer-script"]
    printed = call(*on_null_gpu, packed / "check-gpu", *cases, cwd=tmp_path, env=os.environ | variables)
    assert f"CUPTI API {cupti}," in printed and "\n2 ok\n" in printed

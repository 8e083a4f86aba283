"""The shim's dlsym must answer as the C library's does."""

import shutil
import subprocess

from closed_source.trainer_runs import NULL_LIBRARIES, PROGRAMS
from support import shim_runs
from support.paths import SHIM
from support.shim_runs import run

CUBLAS_12, CUBLAS_13 = (shim_runs.PROGRAMS / f"{major}/libcublas.so.{major}" for major in (12, 13))


def unharmed(folder, *arguments):
    plain = run(folder, [PROGRAMS / "lookups", *arguments], shim=False)
    watched = run(folder, [PROGRAMS / "lookups", *arguments])
    assert (watched.code, watched.output) == (0, plain.output), watched.errors
    return watched


def owners(folder, library, names, **variables):
    job = run(folder, [PROGRAMS / "lookups", "owners", library, *names], **variables)
    assert job.code == 0, job.errors
    return dict(zip(names, job.output.split(), strict=True))


def exports(library):
    command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", library]
    return {name.split("@")[0] for name in subprocess.check_output(command, text=True).split()}


def test_each_handle_leads_to_its_own_library(tmp_path):
    third = shutil.copy(CUBLAS_12, tmp_path / "libcopy.so")
    job = unharmed(tmp_path, "copies", CUBLAS_12, CUBLAS_13, third)
    assert job.output.split() == ["12", "13", "12"] * 2
    assert [gemm["m"] for gemm in job.trace.all("gemm")] == [2, 3, 5, 6]


def test_dlerror_is_kept_and_no_function_is_made_up(tmp_path):
    lines = unharmed(tmp_path, "errors", CUBLAS_12).output.splitlines()
    assert lines[0] == "1 no error"
    assert lines[2].startswith("0 ") and "cublasSgemm_v2" in lines[2]


def test_default_and_next_are_those_of_the_caller(tmp_path):
    job = unharmed(tmp_path, "scopes", PROGRAMS / "libscoped_library.so")
    assert job.output.split() == ["libscoped_library.so", "nothing", "libcublas.so.12", "nothing"]


def test_exactly_the_wrapped_names_are_answered_by_the_shim(tmp_path):
    wrapped = exports(SHIM)
    for file in "cublas.so.13", "cublasLt.so.13", "cudnn.so.9", "cupti.so.13", "nccl.so.2", "cuda.so.1":
        names = exports(NULL_LIBRARIES / f"lib{file}")
        found = owners(tmp_path, NULL_LIBRARIES / f"lib{file}", sorted(names))
        assert {name for name, owner in found.items() if owner == SHIM.name} == names & wrapped


def test_a_tool_that_wraps_dlsym_and_malloc_still_works(tmp_path):
    tool = PROGRAMS / "libother_tool.so"
    for order in [SHIM, tool], [tool, SHIM]:
        found = owners(tmp_path, CUBLAS_12, ["known_to_other_tool"], LD_PRELOAD=":".join(map(str, order)))
        assert found == {"known_to_other_tool": tool.name}

"""Being preloaded changes nothing that a program can ask, and a job may drop or reorder the preload."""

import shutil
import sys

import pytest
from support.paths import FASTMON, ROOT, SHIM
from support.shim_runs import PROGRAMS, SCENARIO, assert_same, run, run_both_ways, run_unharmed

pytestmark = pytest.mark.unsanitized

CUBLAS = PROGRAMS / "12/libcublas.so.12"
PROBE, GROUP = PROGRAMS / "libprobe.so", PROGRAMS / "libprobe_group.so"
LAZY_PROBE = PROGRAMS / "liblazy_probe.so"
NULL_LIBRARIES = ROOT / "build/lib/nullgpu"
# By a weak reference, one in a table, RTLD_DEFAULT, RTLD_NEXT and the program's handle.
NOTHING, EVERY_WAY = "0 0 0 0 0", "12 12 12 12 12"


@pytest.mark.parametrize("disabled", [0, 1])
@pytest.mark.parametrize(
    ("opened", "preloaded", "expected"),
    [
        pytest.param([], [], [NOTHING], id="no cuBLAS"),
        pytest.param([], [CUBLAS], [EVERY_WAY], id="there from the start"),
        pytest.param([PROBE], [], [NOTHING, NOTHING], id="a plugin without it"),
        pytest.param([CUBLAS, PROBE], [], [NOTHING, NOTHING], id="private to another plugin"),
        pytest.param([f"+{CUBLAS}", PROBE], [], [NOTHING, "12 12 12 0 12"], id="opened for all"),
        pytest.param([GROUP], [], [NOTHING, "12 12 12 12 0"], id="a sibling in the plugin"),
        pytest.param([], [PROBE], [NOTHING, NOTHING], id="a library that starts before the shim"),
        pytest.param([f"^{PROBE}"], [], [NOTHING, NOTHING], id="deep-bound without it"),
        pytest.param([f"^{LAZY_PROBE}"], [], [NOTHING, NOTHING], id="deep-bound lazily without it"),
        pytest.param([f"^{PROBE}"], [CUBLAS], [EVERY_WAY, "12 12 12 0 12"], id="deep-bound with it"),
    ],
)
def test_a_probe_finds_cublas_only_where_it_is(tmp_path, opened, preloaded, expected, disabled):
    variables = {"also_preload": ":".join(map(str, preloaded)), "FASTMON_DISABLE": disabled}
    result = run_both_ways(tmp_path, [PROGRAMS / "probing_program", *opened], **variables)
    assert result.output.splitlines() == expected
    assert bool(result.traces) == ("12" in result.output and not disabled)


def test_a_deep_bound_plugin_finds_the_cublas_that_it_brings(tmp_path):
    result = run_both_ways(tmp_path, [PROGRAMS / "probing_program", f"^{GROUP}"])
    assert result.output.splitlines() == [NOTHING, "12 12 12 12 0"]


def test_no_export_answers_a_probe(tmp_path):
    names = [
        "ncclAllReduce",
        "ncclProfiler_v4",
        "cudnnBackendExecute",
        "cuptiSubscribe",
        "InitializeInjection",
    ]
    program = f"import ctypes; print([hasattr(ctypes.CDLL(None), name) for name in {[*names, 'dlclose']}])"
    assert run_both_ways(tmp_path, [sys.executable, "-c", program]).output == f"{[False] * 5 + [True]}\n"


@pytest.mark.parametrize(("program", "code_of_a_fault"), [("sanitized", 1), ("sanitized_with_options", 42)])
def test_a_program_built_with_address_sanitizer(tmp_path, program, code_of_a_fault):
    result = run_both_ways(tmp_path, [PROGRAMS / program])
    assert (len(result.trace.all("gemm")), len(result.trace.all("end"))) == (1, 1)
    faulty = run(tmp_path, [FASTMON, "run", "--", PROGRAMS / program, "overflow"], shim=False)
    assert faulty.code == code_of_a_fault
    assert "heap-buffer-overflow" in faulty.errors


@pytest.mark.parametrize("change", ["unset LD_PRELOAD", "export LD_PRELOAD=libm.so.6"])
def test_a_script_that_drops_the_preload_keeps_its_profiler_and_is_told(tmp_path, change):
    command = ["sh", "-c", f'{change}; exec "$@"', "sh", SCENARIO, "records_activity", 0]
    result = run_both_ways(tmp_path, command, RANK=3, WORLD_SIZE=4)
    assert "had 40 kernels" in result.output
    ((rank, warning),) = result.logged("warning")
    assert (rank, "LD_PRELOAD was unset or replaced" in warning) == (3, True)
    errors = run(tmp_path, [FASTMON, "run", "--", *command], shim=False).errors
    assert "no trace: the job unset or replaced LD_PRELOAD" in errors
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("library", "code", "scenario"),
    [("libcublas.so.13", "preload_order", "launches"), ("libcupti.so.13", "no_cupti", "subscribes")],
)
def test_a_wrapped_library_ahead_of_the_shim_is_named(tmp_path, library, code, scenario):
    result = run(tmp_path, [SCENARIO, scenario], LD_PRELOAD=f"{NULL_LIBRARIES / library}:{SHIM}")
    assert_same(result, run(tmp_path, [SCENARIO, scenario], shim=False))
    (warning,) = result.warnings
    assert warning.startswith(f"{library} stands ahead of fastmon in LD_PRELOAD")
    assert result.trace.notices() == [code]


@pytest.mark.parametrize("keeps_first", [True, False])
def test_a_second_copy_of_the_shim_is_no_rival(tmp_path, keeps_first):
    copy = shutil.copy(SHIM, tmp_path)
    script = f'LD_PRELOAD={copy}{":$LD_PRELOAD" * keeps_first} exec "$@"'
    result = run(tmp_path, ["sh", "-c", script, "sh", SCENARIO, "launches", 3])
    assert (result.warnings, len(result.trace.launches("touch")), len(result.trace.all("gemm"))) == ([], 3, 1)


@pytest.mark.parametrize("command", [["env"], [SCENARIO, "records_activity", 0], [SCENARIO, "steps", 12]])
def test_disabled_it_does_nothing(tmp_path, command):
    variables = {"FASTMON_DISABLE": 1, "FASTMON_CUBLAS_LOG": 1, "FASTMON_LOG_LEVEL": "debug"}
    plain, watched = (run(tmp_path, command, shim, **variables) for shim in (False, True))
    assert watched.output.replace(f"LD_PRELOAD={SHIM}\n", "") == plain.output
    assert (watched.code, watched.errors, list(tmp_path.iterdir())) == (0, "", [])


@pytest.mark.parametrize("also", ["", "unset LD_PRELOAD"])
def test_a_script_may_disable_it_for_one_command(tmp_path, also):
    result = run_both_ways(tmp_path, ["sh", "-c", f"{also}\nFASTMON_DISABLE=1 {SCENARIO} launches"])
    assert (result.errors, list(tmp_path.iterdir())) == ("", [])


def test_a_process_may_disable_it_until_cuda_starts(tmp_path):
    program = f"""
import ctypes, os
os.environ["FASTMON_DISABLE"] = "1"
cuda, context = ctypes.CDLL("{NULL_LIBRARIES}/libcuda.so.1"), ctypes.c_void_p()
print(cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context))
print(cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), 4096))
"""
    result = run(tmp_path, [sys.executable, "-c", program], LD_LIBRARY_PATH=NULL_LIBRARIES)
    assert (result.output.split(), result.errors, list(tmp_path.iterdir())) == (["0"] * 4, "", [])


def test_a_mistyped_switch_is_pointed_out(tmp_path):
    (warning,) = run_unharmed(tmp_path, "launches", FASTMON_DISABLE="please").warnings
    assert "FASTMON_DISABLE=please is not 0 or 1" in warning

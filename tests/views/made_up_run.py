"""Traces of a data-parallel job whose every figure follows from a few numbers."""

import json
import subprocess

from support.paths import A100, FASTMON
from support.shim_runs import environment

US, MIB = 1000, 2**20
BASE_S = 1_790_000_000
SIZE = 4096
STEP_FLOPS = 3 * 2 * SIZE**3
STEP_NS, GEMM_NS, REDUCE_NS, UPDATE_NS = 4000 * US, 1000 * US, 400 * US, 100 * US
MFU = STEP_FLOPS / 312e12 / (STEP_NS / 1e9)
REDUCED_BYTES, LASTING_BYTES, PEAK_BYTES, RESERVED_BYTES = 4 * MIB, 64 * MIB, 96 * MIB, 128 * MIB

GEMM = "ampere_bf16_s16816gemm_bf16_128x128_nn"
REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
UPDATE = "multi_tensor_apply_kernel<TensorListMetadata<2>, FusedSgdMathFunctor<float, 2> >"
SHAPELESS = "cutlass_80_tensorop_bf16_s16816gemm_bf16_64x64_tn"


def fastmon(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 120, "env": environment(False)} | options
    return subprocess.run([FASTMON, *map(str, arguments)], **options)


def step_records(step, slower_ns, shapeless, gathers):
    """Three GEMMs, an all-reduce and the update, which ends with the step. The GPU idles at its start."""
    start, end = step * STEP_NS, (step + 1) * STEP_NS
    gemm = {"e": "gemm", "type": "bf16", "m": SIZE, "n": SIZE, "k": SIZE}
    reduce = {"e": "collective", "kind": "all_reduce", "type": "fp32", "comm": 1, "count": REDUCED_BYTES // 4}
    block = {"e": "tensor", "at": "7f1000000000", "held": RESERVED_BYTES}
    work = [
        *((reduce | {"kind": "all_gather"}, 2, 100 * (1 + i % 7), {}) for i in range(gathers)),
        (gemm | {"ta": True}, 1, GEMM_NS + slower_ns, {}),
        (None if shapeless else gemm, 4 if shapeless else 1, GEMM_NS, {"ph": "bwd"}),
        (gemm | {"tb": True}, 1, GEMM_NS, {"ph": "bwd"}),
        (reduce, 2, REDUCE_NS - slower_ns, {"ph": "bwd"}),
        (None, 3, UPDATE_NS, {}),
    ]
    yield block | {"t": start + US, "n": PEAK_BYTES - LASTING_BYTES, "live": PEAK_BYTES}
    on_gpu = end - sum(length for _, _, length, _ in work)
    for i, (call, kernel, length, phase) in enumerate(work):
        number, issued = len(work) * step + i + 1, {"t": start + US + i + 1} | phase
        if call:
            yield call | issued | {"call": number}
        yield issued | {"e": "launch", "id": number, "k": kernel, "s": 7, "call": number if call else 0}
        yield {"e": "gpu", "t": on_gpu, "ns": length, "id": number, "k": kernel, "s": 7}
        on_gpu += length
    yield block | {"t": start + 9 * US, "n": LASTING_BYTES - PEAK_BYTES, "live": LASTING_BYTES}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_run(
    folder,
    ranks=2,
    steps=8,
    *,
    slow_rank=None,
    shapeless=False,
    gathers=0,
    kernel=GEMM,
    header=lambda rank: {},
):
    folder.mkdir(exist_ok=True)
    bodies = {
        slow: lines(
            record
            for step in range(steps)
            for record in step_records(step, slow * 300 * US, shapeless, gathers)
        )
        for slow in {False, slow_rank is not None}
    }
    names = enumerate([kernel, REDUCE, UPDATE, SHAPELESS], start=1)
    start = lines(
        [{"e": "device", "name": A100, "multiprocessors": 108, "bytes": 80 * 2**30}]
        + [{"e": "kernel", "dev": -1, "k": number, "name": name} for number, name in names]
        + [
            {
                "e": "tensor",
                "at": "7f0000000000",
                "n": LASTING_BYTES,
                "live": LASTING_BYTES,
                "held": RESERVED_BYTES,
            }
        ]
    )
    for rank in range(ranks):
        first = {
            "e": "header",
            "format": "fastmon-trace",
            "version": 2,
            "base_unix_s": BASE_S,
            "run": "made-up",
        }
        first |= {"host": f"node{rank // 8}", "pid": 100 + rank, "rank": rank, "world_size": ranks} | header(
            rank
        )
        group = {"e": "communicator", "comm": 1, "hash": "ab", "rank": rank, "size": ranks}
        text = lines([first]) + start + lines([group]) + bodies[rank == slow_rank] + lines([{"e": "end"}])
        (folder / f".rank{rank}").write_text(text)
        (folder / f".rank{rank}").rename(folder / f"rank{rank}.jsonl")
    return folder

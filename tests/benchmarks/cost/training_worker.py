"""Trains for as many steps as each line of input says, and answers with their mean cost.

From a line that ends with "pinned" on, its threads keep to their cores.
"""

import contextlib
import ctypes
import gc
import json
import os
import sys
import time
from pathlib import Path

import formulas
import models
import torch
from torch.profiler import profile
from transformer import SHAPES

# Long enough for the shim's writer to finish a round's records, so that they burden no other process.
SETTLE_S = 0.04
EAGER_STEPS = 3  # Before a capture.
CORES = sorted(os.sched_getaffinity(0))


def pin_threads():
    """Forward and backward take turns. Left to the scheduler, they share a core and its cache by luck."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            trains = int(task.name) == os.getpid() or "autograd" in (task / "comm").read_text()
            os.sched_setaffinity(int(task.name), CORES[-1:] if trains else CORES[:-1] or CORES)


def settle():
    """Gives the CPU time that it took. It spins, since a core that has idled slows whoever runs next."""
    cpu_start, end = time.thread_time(), time.perf_counter() + SETTLE_S
    while time.perf_counter() < end:
        pass
    return time.thread_time() - cpu_start


def make_step(shape, batch, length, graphed):
    model = models.build(shape)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=graphed)
    ids = models.batch(shape, batch, length)

    def launch():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=not graphed):
            loss = models.loss_of(model, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    work = captured(launch) if graphed else launch

    def step():
        work()
        torch.cuda.synchronize()

    return step


def captured(launch):
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(EAGER_STEPS):
            launch()
    with torch.cuda.graph(graph):
        launch()
    return graph.replay


def run_round(step, steps, mode):
    profiling = mode == "torch_profiler"
    with profile(record_shapes=True, profile_memory=True) if profiling else contextlib.nullcontext() as seen:
        cpu_start = time.process_time()
        step()  # It finds the caches filled by another process.
        start = time.perf_counter()
        for _ in range(steps - 1):
            step()
        answer = {"step_s": (time.perf_counter() - start) / (steps - 1)}
        cpu_start += settle()
        answer["cpu_s"] = (time.process_time() - cpu_start) / steps
    if profiling:
        events = seen.profiler.kineto_results.events()
        answer["gpu_records"] = sum(event.device_type() == torch.autograd.DeviceType.CUDA for event in events)
    if "empty_subscriber" in (path := os.environ.get("CUDA_INJECTION64_PATH", "")):
        subscriber = ctypes.CDLL(path)
        answer["cupti_status"] = subscriber.cupti_status()
        answer["called_back"] = subscriber.take_called_back()
        answer["activity_bytes"] = subscriber.take_activity_bytes()
    return answer


def main():
    shape, batch, length = SHAPES[sys.argv[1]], int(sys.argv[2]), int(sys.argv[3])
    graphed = sys.argv[4] == "graphed"
    step = make_step(shape, batch, length, graphed)
    facts = {"model_flops": formulas.transformer(shape, batch, length)["model"]}
    steps_done = EAGER_STEPS if graphed else 0
    gc.freeze()  # A full collection takes longer than a step, in whichever round it falls.
    for line in sys.stdin:
        steps, *pinned = line.split()
        if pinned:
            pin_threads()
        answer = run_round(step, int(steps), os.environ["BENCHMARK_MODE"])
        steps_done += int(steps)
        print(json.dumps(answer | facts | {"steps": int(steps), "steps_done": steps_done}), flush=True)


if __name__ == "__main__":
    main()

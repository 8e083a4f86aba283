"""Jobs that take the shim's riskiest paths. Arguments: a function of this file, and its arguments.

They train one plain MLP, so that a case fails for its own hazard and not for an attention kernel's layout.
"""

import ctypes
import os
import resource
import signal
import sys
import time
from pathlib import Path

import formulas
import ranks
import torch
from torch import nn
from torch.profiler import ProfilerAction, profile, schedule
from witness import Witness, size_of

LAYERS, WIDTH, MIB = 4, 2048, 1 << 20


def library(name):
    return ctypes.CDLL(f"lib{name}.so.{torch.version.cuda.split('.')[0]}")


class Job:
    def __init__(self, rows=4096, half=torch.bfloat16, **optimizer_options):
        with torch.device("cuda"):
            layers = ((nn.Linear(WIDTH, WIDTH, False), nn.GELU()) for _ in range(LAYERS))
            self.model = nn.Sequential(*(layer for pair in layers for layer in pair))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **optimizer_options)
        self.rows, self.half = rows, half
        self.flops = formulas.matmuls(2 * rows * WIDTH * WIDTH, passes=3 * LAYERS - 1)
        self.witness = Witness(size_of(self.model))
        self.witness.holds(self.model.parameters())
        self.facts = self.witness.facts

    def loss(self, batch=None):
        batch = torch.randn(self.rows, WIDTH, device="cuda") if batch is None else batch
        with torch.autocast("cuda", self.half, cache_enabled=False):
            return self.model(batch).float().square().mean()

    def step(self, batch=None):
        self.loss(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps, batch=None):
        for _ in range(steps):
            self.step(batch)
            self.witness.end_step(self.flops)


def profiled():
    job = Job()
    sessions, steps = job.facts["session_kernels"], job.facts["profiled_steps"] = [], []

    def count(profiler):
        sessions.append(sum(event.device_type.name == "CUDA" for event in profiler.events()))

    job.train(10)
    with profile(schedule=schedule(wait=3, warmup=1, active=3, repeat=2), on_trace_ready=count) as profiler:
        for _ in range(14):
            if profiler.current_action != ProfilerAction.NONE:
                steps.append(len(job.facts["step_ends_s"]))
            job.train(1)
            profiler.step()
    with profile(profile_memory=True, record_shapes=True) as profiler:
        steps.append(len(job.facts["step_ends_s"]))
        job.train(1)
    count(profiler)
    # The shim needs a moment to take CUPTI back.
    for _ in range(30):
        time.sleep(0.1)
        job.train(1)
    job.witness.write()


def faulting():
    """A device-side assert, which unlike a stray address does not trouble the card's other users."""
    job = Job()
    false = torch.zeros(1).cuda()
    job.train(20)
    job.witness.write()
    loss = job.loss().detach()
    loss.item()
    loss = loss.exp()
    torch._assert_async(false)
    loss.sqrt().item()


def killed():
    job = Job()
    job.train(20)
    job.witness.write()
    job.loss().item()
    time.sleep(2)  # The trace may lack a job's last second.
    os.kill(os.getpid(), signal.SIGKILL)


def forked_loaders():
    """Each epoch forks its workers anew, after CUDA has started."""
    job = Job(rows=64)
    data = torch.arange(8.0 * job.rows)[:, None].expand(-1, WIDTH)
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(data, job.rows, pin_memory=True, **workers)
    job.facts["batches"] = []
    for _ in range(3):
        for batch in loader:
            job.facts["batches"].append(int(batch[0, 0]) // job.rows)
            job.train(1, batch.cuda(non_blocking=True))
    job.witness.write()


def nearly_full():
    """Leaves 4 MiB free. It asks the driver, since a refusal would make PyTorch give its cache back."""
    driver, held = ctypes.CDLL("libcuda.so.1"), []

    def take(size):
        held.append(address := ctypes.c_uint64())
        return driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0

    job = Job(rows=256, foreach=False)
    job.train(5)
    assert take(4 * MIB)
    for size in 8192, 512, 32, 2:
        while take(size * MIB):
            pass
    driver.cuMemFree_v2(held[0])
    job.facts["free_bytes"] = torch.cuda.mem_get_info()[0]
    job.train(2000)  # More kernels than CUPTI's first buffers hold, so that it must get more or reuse them.
    job.witness.write()


def graphs():
    """Replays a whole step, which takes long enough for sampled timing to switch between two of them."""
    job = Job(rows=65536, capturable=True)
    batch, graph = torch.randn(job.rows, WIDTH, device="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        job.train(3, batch)
    with torch.cuda.graph(graph):
        job.step(batch)
    for _ in range(400):
        graph.replay()
        job.witness.end_step(job.flops)
    version = ctypes.c_uint32()
    library("cupti").cuptiGetVersion(ctypes.byref(version))
    job.facts["cupti_version"] = version.value
    job.witness.write()


def skipped_steps():
    """Some batches overflow fp16, so that GradScaler finds infinite gradients and skips their updates."""
    job, scaler = Job(rows=256, half=torch.float16), torch.amp.GradScaler()
    computes = not hasattr(ctypes.CDLL("libcuda.so.1"), "nullgpu_times_are_modelled")
    job.optimizer.register_step_post_hook(lambda *_: updated.append(number))
    job.facts["overflowed"] = overflowed = [0, 1, 9, 15, 16]
    job.facts["updated"] = updated = []
    for number in range(24):
        batch = torch.randn(job.rows, WIDTH) * (1e6 if number in overflowed else 1)
        scaler.scale(job.loss(batch.cuda())).backward()
        scaler.unscale_(job.optimizer)
        if not computes:
            for found in scaler._found_inf_per_device(job.optimizer).values():
                found.copy_(torch.tensor(float(number in overflowed)))
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()
        job.witness.end_step(job.flops)
    job.witness.write()


def many_launches(millions):
    job, per_step = Job(rows=64), 2000
    job.facts["own_launches_per_step"], job.facts["resident_bytes"] = per_step, []
    for _ in range(10):
        for _ in range(int(float(millions) * 1e5 / per_step)):
            scratch = torch.ones(32, device="cuda")
            for _ in range(per_step):
                scratch.neg_()
            del scratch
            job.train(1)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        job.facts["resident_bytes"].append(pages * resource.getpagesize())
    job.witness.write()


if __name__ == "__main__":
    ranks.join()
    globals()[sys.argv[1]](*sys.argv[2:])

"""Trains with data-loader workers, and profiles itself three times. Prints what the shim must not change."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerAction, profile, schedule

WIDTH, BATCH = 4096, 512
facts = {"sessions": [], "profiled": [], "data": []}
model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 64)).cuda()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
# The workers are forked after CUDA has started, and anew for each epoch.
workers = {"num_workers": 2, "multiprocessing_context": "fork"} if "--workers" in sys.argv else {}
loader = torch.utils.data.DataLoader(range(12), **workers)
# No tensor is kept: one from before a session would make PyTorch warn, with the time, when it is freed.
batches = (number for _ in range(3) for number in map(int, loader))


def train(steps, profiler=None):
    for _ in range(steps):
        if profiler is not None and profiler.current_action != ProfilerAction.NONE:
            facts["profiled"].append(len(facts["data"]))
        facts["data"].append(next(batches))
        model(torch.zeros(BATCH, WIDTH, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if profiler is not None:
            # Otherwise a session would hold some of its warm-up's kernels, depending on the timing.
            torch.cuda.synchronize()
            profiler.step()


def count(profiler):
    facts["sessions"].append(sum(event.device_type.name == "CUDA" for event in profiler.events()))


def has_resumed(trace, after_unix_s):
    try:
        header, *records = map(json.loads, trace.read_text().split("\n")[:-1])
    except json.JSONDecodeError:  # The writer was replacing the last line.
        return False
    ends = (record["t"] for record in records if record["e"] == "gap" and record.get("ends"))
    return any(header["base_unix_s"] + time_ns / 1e9 > after_unix_s for time_ns in ends)


def wait_for_shim(after_unix_s):
    """The last steps need a shim that has resumed. The trace lags, and may end with an earlier gap."""
    deadline = time.monotonic() + 60
    for trace in Path().rglob("*.jsonl"):
        while not has_resumed(trace, after_unix_s) and time.monotonic() < deadline:
            time.sleep(0.05)


train(6)
with profile(schedule=schedule(wait=2, warmup=1, active=2, repeat=2), on_trace_ready=count) as scheduled:
    train(10, scheduled)
train(3)
with profile(profile_memory=True) as last:
    train(2, last)
    in_last_session = time.time()
    # Set any earlier, it makes Kineto tear this very session down.
    os.environ["TEARDOWN_CUPTI"] = "1"
count(last)
train(1)
wait_for_shim(in_last_session)
train(6)
torch.cuda.synchronize()
facts["peak"] = torch.cuda.max_memory_allocated()
facts["parameters"] = sum(parameter.numel() for parameter in model.parameters())
facts["flops"] = 2 * BATCH * WIDTH * (2 * WIDTH + 3 * 64)
print(json.dumps(facts))

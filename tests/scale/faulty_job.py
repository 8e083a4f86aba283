"""DDP on a model that keeps the GPU busy, with faults that begin at a chosen step."""

import argparse
import json
import os
import random
import signal
import time

import ranks
import torch
import torch.distributed as dist


def tell(facts):
    """In one write, since the ranks share a pipe."""
    os.write(1, (json.dumps(facts) + "\n").encode())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, default=1, help="fork this many; leave it out under torchrun")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--kill-at", type=int, help="rank 1 dies in this step of the first attempt")
parser.add_argument("--slow-from", type=int, help="rank 1 has more to do from this step on")
parser.add_argument("--slow", choices=["input", "kernels"], default="input")
parser.add_argument("--vary-length", action="store_true")
args = parser.parse_args()

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
ranks.join(args.ranks)
with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).bfloat16()
    inputs = torch.empty(131072, 4096, dtype=torch.bfloat16)
    square = torch.empty(16384, 16384, dtype=torch.bfloat16)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
lengths = random.Random(0)

marks = {"rank": dist.get_rank(), "attempt": attempt, "starts": []}
for step in range(args.steps):
    marks["starts"].append(time.time())
    slow = dist.get_rank() == 1 and args.slow_from is not None and step >= args.slow_from
    if dist.get_rank() == 1 and attempt == 0 and step == args.kill_at:
        tell(marks)
        os.kill(os.getpid(), signal.SIGKILL)
    if slow and args.slow == "input":
        time.sleep(0.15)
    torch.zeros(8).cuda()
    loss = model(inputs[: lengths.randrange(32768, 131072) if args.vary_length else None]).mean()
    if slow and args.slow == "kernels":
        square @ square
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
tell(marks | {"end": time.time()})
ranks.leave()

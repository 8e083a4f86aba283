"""DDP on a model that keeps the GPU busy with few launches, where one rank's host may be held up."""

import argparse
import time

import ranks
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, default=2)
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--slow-host", type=int, help="this rank sleeps for 5%% of a step in each")
args = parser.parse_args()

ranks.join(args.ranks)
with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(6))).bfloat16()
    batch = torch.empty(131072, 4096, dtype=torch.bfloat16)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

shortest = None
for _ in range(args.steps):
    if shortest and dist.get_rank() == args.slow_host:
        time.sleep(0.05 * shortest)
    start = time.perf_counter()
    loss = model(batch).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    elapsed = time.perf_counter() - start
    shortest = min(shortest or elapsed, elapsed)
ranks.leave()

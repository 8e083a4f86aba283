"""DDP on two ranks, with varying batches, whose hosts run many steps ahead. Prints its own figures."""

import json

import ranks
import torch
import torch.distributed as dist

STEPS, LAYERS, WIDTH = 100, 6, 4096

ranks.join(2)
with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).bfloat16()
    batch = torch.empty(16384, WIDTH, dtype=torch.bfloat16)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

ends, flops = [], []
for step in range(STEPS):
    rows = 16384 - 2048 * (step % 3)
    model(batch[:rows]).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    flops.append(2 * rows * WIDTH * WIDTH * (3 * LAYERS - 1))
    ends.append(torch.cuda.Event(enable_timing=True))
    ends[-1].record()
torch.cuda.synchronize()
if dist.get_rank() == 0:
    print(json.dumps({"flops": flops, "ends_s": [ends[0].elapsed_time(end) / 1e3 for end in ends]}))
ranks.leave()

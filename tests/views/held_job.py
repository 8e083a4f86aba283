"""DDP on two ranks. Rank 1 stands still while the file `hold` exists, and the job ends soon after."""

import json
import time
from pathlib import Path

import ranks
import torch
import torch.distributed as dist

ranks.join(2)
with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    batch = torch.empty(8192, 1024)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

steps, held, over = 0, False, False
while not over:
    time.sleep(0.05)
    while dist.get_rank() == 1 and Path("hold").exists():
        held = True
        time.sleep(0.05)
    flag = torch.tensor([held], dtype=torch.int32).cuda()
    dist.broadcast(flag, 1)
    over = flag.item()
    model(batch).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    steps += 1
    if steps == 1:
        # Until NCCL's watchdog has looked, the first bucket stays, so the peaks would differ by chance.
        dist.group.WORLD._wait_for_pending_works()

if dist.get_rank() == 0:
    weights = sum(weight.nbytes for weight in model.parameters())
    print(
        json.dumps({"steps": steps, "weight_bytes": weights, "peak_bytes": torch.cuda.max_memory_allocated()})
    )
torch.cuda.synchronize()
ranks.leave()

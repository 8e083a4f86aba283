"""Four stages on two ranks, each of which needs shapes that only the other can work out."""

import torch
import torch.distributed as dist
from torch.distributed import pipelining

WIDTHS = [256, 512, 1024, 2048, 4096]

dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
device = torch.device("cuda", rank)
rows = torch.tensor([32 if rank == 0 else 0], device=device)
dist.broadcast(rows, 0)
assert rows.item() == 32

layers = {index: torch.nn.Linear(*WIDTHS[index : index + 2], device=device) for index in (rank, rank + 2)}
stages = [pipelining.PipelineStage(layer, index, 4, device) for index, layer in layers.items()]
schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.AdamW(torch.nn.ModuleList(layers.values()).parameters())
while True:
    if rank == 0:
        schedule.step(torch.empty(32, WIDTHS[0], device=device))
    else:
        schedule.step(target=torch.empty(32, WIDTHS[-1], device=device))
    optimizer.step()
    optimizer.zero_grad()
    loss = [1.5 if rank == 1 else None]
    dist.broadcast_object_list(loss, src=1)
    assert loss == [1.5]

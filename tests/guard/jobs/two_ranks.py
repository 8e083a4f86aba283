"""Uses what talks within a job: a rendezvous, gloo, NCCL, a loader's workers, and a compiler's caches."""

import torch
import torch.distributed as dist

dist.init_process_group("cpu:gloo,cuda:nccl")
torch.cuda.set_device(dist.get_rank())
total = sum(batch.sum() for batch in torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=2))
dist.all_reduce(total)
dist.all_reduce(torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device="cuda")))
print(f"sum {int(total)}\n", end="")
dist.destroy_process_group()

"""What scripts ask of their peers, and then endless training with accumulated gradients."""

import itertools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", device_id=device)
rank, world = dist.get_rank(), dist.get_world_size()
assert torch.cuda.device_count() == int(os.environ["LOCAL_WORLD_SIZE"])
host = dist.new_group(backend="gloo")
mesh = init_device_mesh("cuda", (world // 8, 8), mesh_dim_names=("dp", "tp"))

for group, place in [(None, "cuda"), (host, "cpu"), (mesh["tp"].get_group(), "cuda")]:
    size = dist.get_world_size(group)
    dist.barrier(group)
    count = torch.tensor([3], device=place)
    dist.all_reduce(count, group=group)
    assert count.item() == 3 * size
    gathered = [None] * size
    dist.all_gather_object(gathered, {"rows": 5}, group)
    assert gathered == [{"rows": 5}] * size
    dist.gather_object("part", gathered if rank == 0 else None, dst=0, group=group)
    assert rank > 0 or gathered == ["part"] * size
    share = [None]
    dist.scatter_object_list(share, list(range(size)) if rank == 0 else None, src=0, group=group)
    assert share == [dist.get_rank(group)]
dist.monitored_barrier(host)
store = dist.TCPStore("127.0.0.1", int(os.environ["LISTENING_PORT"]), world, is_master=False)
store.set(f"name/{rank}", "mine")
assert store.get(f"name/{world - 1}") == b"mine" and store.add("arrived", 1) == world
print("peers answered", rank, world, os.environ["LOCAL_WORLD_SIZE"], os.environ["CUSTOMIZED"])

layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(4))).to(device)
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters())
with torch.no_grad():
    for _ in range(50):
        model(torch.empty(16, 2048, device=device))
for batch in itertools.count(1):
    loss = model(torch.empty(16, 2048, device=device)).sum()
    loss.backward()
    print("held after batch", batch, torch.cuda.memory_allocated())
    if batch % 8 == 0:
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

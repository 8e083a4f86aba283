"""Trains on two ranks that torch.multiprocessing.spawn starts, with nothing about them in the environment."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def said(text, log):
    deadline = time.monotonic() + 60
    while text not in log.read_text() and time.monotonic() < deadline:
        time.sleep(0.05)
    return text in log.read_text()


def train(rank, log):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{log}.store", rank=rank, world_size=2)
    layers = [torch.nn.Embedding(1000, 128), torch.nn.Linear(128, 512), torch.nn.Linear(512, 1000)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    peaks = []
    for step in range(1, 7):
        ids = torch.randint(1000, (3, 200)).cuda()
        torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        if step == 3 and rank == 0:
            print("said in time" if said("Model size", log) else "said too late")
        optimizer.step()
        optimizer.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated())
    if rank == 1:
        print(sum(p.numel() for p in model.parameters()), 2 * ids.numel(), peaks[4], peaks[5])
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (Path(sys.argv[1]),), nprocs=2)

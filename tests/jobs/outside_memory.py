"""Measures the card's memory that PyTorch's allocator does not hold. Argument: the number of ranks."""

import os
import sys

import models
import ranks
import torch
import torch.distributed as dist
from transformer import SHAPES
from witness import Witness


def outside_bytes():
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def context():
    bare = outside_bytes()
    model = models.build(SHAPES["gpt2"])
    with torch.autocast("cuda", torch.bfloat16):
        loss = models.loss_of(model, models.batch(SHAPES["gpt2"], 2, 1024))
    loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    return {"a new context": bare, "after a step of GPT-2": outside_bytes()}


def communicators(count):
    ranks.fork(count)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    values, taken = torch.ones(64 << 20, device="cuda"), {}
    dist.init_process_group("nccl")  # Without a device, each communicator is made at its first use.
    for name, group in ("the first communicator", None), ("a second", dist.new_group()):
        before = outside_bytes()
        dist.all_reduce(values, group=group)
        dist.all_gather_into_tensor(values, values.chunk(count)[dist.get_rank()], group=group)
        taken[name] = outside_bytes() - before
    ranks.leave()
    return taken


if __name__ == "__main__":
    count, witness = int(sys.argv[1]), Witness()
    witness.facts["outside_bytes"] = context() if count == 1 else communicators(count)
    witness.write()

"""Llama 3 from transformers, with FSDP2 and checkpointing. Arguments: 8b or 70b, and meta or cuda."""

import sys

import models
import ranks
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformer import Shape

SIZES = {
    "8b": Shape(True, 128256, 4096, 14336, 32, 32, 8, tied=False),
    "70b": Shape(True, 128256, 8192, 28672, 80, 64, 8, tied=False),
}
shape, device = SIZES[sys.argv[1]], sys.argv[2]

ranks.join()
model = models.build(shape, "transformers", device)
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
blocks = models.blocks_of(model)
for index, block in enumerate(blocks):
    blocks[index] = fully_shard(checkpoint_wrapper(block), mp_policy=policy)
fully_shard(model, mp_policy=policy)
if device == "meta":
    model.to_empty(device="cuda")
optimizer = torch.optim.AdamW(model.parameters())

for step in range(1000):
    ids = models.batch(shape, 1, 8192)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())

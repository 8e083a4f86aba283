"""FSDP2 training. Given a file, PyTorch's FSDPMemTracker watches the second step, and its peak goes there."""

import argparse
import json
from pathlib import Path

import models
import ranks
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformer import SHAPES

parser = argparse.ArgumentParser()
parser.add_argument("--tracker", type=Path)
parser.add_argument("--checkpointed", action="store_true")
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--length", type=int, default=2048)
options = parser.parse_args()

ranks.join()
shape = SHAPES["llama-1b"]
model = models.build(shape, device="meta")
model.checkpointed = options.checkpointed
for module in [*model.blocks, model]:
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
model.to_empty(device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
ids = models.batch(shape, options.batch, options.length)


def step():
    models.loss_of(model, ids).backward()
    optimizer.step()
    optimizer.zero_grad()


if options.tracker:
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    tracker = FSDPMemTracker(model, optimizer)
    tracker.track_inputs((ids,))
    with tracker:
        step()
        tracker.reset_mod_stats()
        step()
    peak = tracker.get_tracker_snapshot("peak")[ids.device]
    options.tracker.write_text(
        json.dumps({getattr(kind, "value", kind): size for kind, size in peak.items()})
    )
else:
    for _ in range(1000):
        step()

"""A transformer with two micro-batches a step and an evaluation, which prints what it did."""

import json

import torch
import torch.nn.functional as F
from torch import nn

STEPS, BATCH, LENGTH, WIDTH, WORDS = 40, 4, 1024, 256, 1000


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(x).view(BATCH, LENGTH, 3, 4, -1).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


model = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS)).cuda().bfloat16()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(STEPS):
    for _ in range(2):
        ids = torch.randint(WORDS, (BATCH, LENGTH)).cuda()
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == STEPS - 5:
        with torch.no_grad():
            model(ids), model(ids)

tokens = 2 * BATCH * LENGTH
weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
facts = {
    "steps": STEPS,
    "tokens": tokens,
    "parameters": sum(parameter.numel() for parameter in model.parameters()),
    "peak_bytes": torch.cuda.max_memory_allocated(),
    "model_flops": 6 * tokens * (weights + 2 * LENGTH * WIDTH),
}
print(json.dumps(facts))

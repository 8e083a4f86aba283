"""A mixture of experts whose experts can be spread over ranks."""

import torch
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from transformer import FeedForward


class Mixture(nn.Module):
    def __init__(self, shape, count):
        super().__init__()
        self.router = nn.Linear(shape.width, count, False)
        self.experts = nn.ModuleList(FeedForward(shape) for _ in range(count))
        self.group = None

    def spread(self, group):
        self.group = group
        self.experts = self.experts[group.rank() :: group.size()]

    def exchange(self, tokens):
        return all_to_all_single(torch.empty_like(tokens), tokens, group=self.group) if self.group else tokens

    def forward(self, x):
        gate = self.router(x).softmax(-1).amax(-1, keepdim=True).to(x.dtype)
        # No kernel runs on the null GPU, so the routing comes from the host: equal shares.
        shares = self.exchange(x.flatten(0, 1)).chunk(len(self.experts))
        mixed = torch.cat([expert(share) for expert, share in zip(self.experts, shares, strict=True)])
        return self.exchange(mixed).view_as(x) * gate

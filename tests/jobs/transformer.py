"""A decoder in the style of GPT-2 or of Llama, in plain PyTorch so that it can be split in every way."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Shape:
    llama: bool
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    positions: int = 1024
    tied: bool = True

    @property
    def head_size(self):
        return self.width // self.heads


SHAPES = {
    "gpt2": Shape(False, 50257, 768, 3072, 12, 12, 12),
    "llama-1b": Shape(True, 128256, 2048, 8192, 16, 32, 8),
    "small-gpt2": Shape(False, 5001, 320, 1280, 4, 10, 10),
    "small-llama": Shape(True, 8000, 512, 1376, 4, 8, 4, tied=False),
}


def norm(shape):
    return nn.RMSNorm(shape.width) if shape.llama else nn.LayerNorm(shape.width)


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_size = shape.head_size
        keys, bias = shape.key_heads * shape.head_size, not shape.llama
        self.q_proj = nn.Linear(shape.width, shape.width, bias)
        self.k_proj = nn.Linear(shape.width, keys, bias)
        self.v_proj = nn.Linear(shape.width, keys, bias)
        self.o_proj = nn.Linear(shape.width, shape.width, bias)

    def forward(self, x):
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (p(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for p in projections)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape != q.shape)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.gate = nn.Linear(shape.width, shape.hidden, False) if shape.llama else None
        self.up = nn.Linear(shape.width, shape.hidden, not shape.llama)
        self.down = nn.Linear(shape.hidden, shape.width, not shape.llama)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x) if self.gate else F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.attention_norm, self.attention = norm(shape), Attention(shape)
        self.mlp_norm, self.mlp = norm(shape), FeedForward(shape)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """A pipeline stage is this with the parts of other stages removed."""

    def __init__(self, shape):
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = None if shape.llama else nn.Embedding(shape.positions, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = norm(shape)
        self.head = nn.Linear(shape.width, shape.vocabulary, False)
        self.checkpointed = False
        if shape.tied:
            self.head.weight = self.embedding.weight

    def forward(self, x):
        if self.embedding:
            x = self.embedding(x)
        if self.positions:
            x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(self.norm(x)) if self.head else x


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

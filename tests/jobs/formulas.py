"""FLOPs by formula. Each function gives one step's, as {"gemm", "conv", "attention", "model"}."""

from collections import Counter

import torch
from torch import nn


def matmuls(flops, passes=3):
    return Counter(gemm=flops * passes, model=flops * passes)


def attention(batch, heads, head_size, queries, keys, causal=None, window=None, backward=True):
    """Counts the mask cell by cell. The diagonal counts half, which makes a causal square half."""
    offset = keys - queries if causal == "bottom_right" else 0
    behind = torch.arange(queries)[:, None] + offset - torch.arange(keys)
    seen = (behind >= 0) if causal else torch.ones_like(behind, dtype=torch.bool)
    if window:
        seen &= behind <= window
    half_cells = 2 * int(seen.sum()) - (int((behind == 0).sum()) if causal else 0)
    forward = 2 * batch * heads * head_size * half_cells
    return Counter(attention=forward * (7 if backward else 2) // 2, model=forward * (3 if backward else 1))


def transformer(shape, batch, length):
    projections = 2 * shape.width * (shape.heads + shape.key_heads) * shape.head_size
    feed_forward = (3 if shape.llama else 2) * shape.width * shape.hidden
    matrices = shape.layers * (projections + feed_forward) + shape.vocabulary * shape.width
    heads = shape.layers * shape.heads
    return matmuls(2 * batch * length * matrices) + attention(
        batch, heads, shape.head_size, length, length, "top_left"
    )


def layers(model, images):
    """Runs a copy of the model without data, and adds up its convolutions and linear layers."""
    total = Counter()

    def count(layer, inputs, output):
        # A transposed convolution multiplies once for each input, the others once for each output.
        places = inputs[0] if getattr(layer, "transposed", False) else output
        flops = 2 * places.numel() * layer.weight[0].numel() * (3 if inputs[0].requires_grad else 2)
        total.update({"gemm" if isinstance(layer, nn.Linear) else "conv": flops, "model": flops})

    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            layer.register_forward_hook(count)
    model.to("meta")(images.to("meta"))
    return total

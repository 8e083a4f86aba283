"""Small models, batches and loops that the programs share."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from transformer import Shape, Transformer, cross_entropy

VOCABULARY = 2000
STEPS = 10


def mlp(*widths, activation=nn.ReLU):
    layers = [(nn.Linear(a, b), activation()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1]).cuda()


def decoder(width=256, layers=2, llama=True, tied=False, dtype=torch.bfloat16):
    heads = width // 64
    shape = Shape(llama, VOCABULARY, width, 3 * width, layers, heads, heads, positions=320, tied=tied)
    with torch.device("cuda"):
        return Transformer(shape).to(dtype)


def llama(**sizes):
    import transformers

    common = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "num_attention_heads": 4}
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=VOCABULARY, **common | sizes)
        )


def floats(*shape):
    return torch.zeros(shape).cuda()


def ids(*shape, below=VOCABULARY):
    return torch.randint(below, shape).cuda()


def bf16():
    return torch.autocast("cuda", torch.bfloat16)


def language_loss(job, model, batch=4, length=96):
    tokens = job.fed(ids(batch, length))
    output = model(tokens)
    return cross_entropy(getattr(output, "logits", output), tokens)


def class_loss(model, *shape):
    logits = model(floats(*shape))
    return F.cross_entropy(logits, ids(shape[0], below=logits.shape[1]))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def trainable(*models):
    return [weight for weight in nn.ModuleList(models).parameters() if weight.requires_grad]


def train(job, models, loss, optimizer=None, steps=STEPS, autocast=False):
    """The plain loop. `models` is one or a list, and `loss` takes no argument."""
    models = models if isinstance(models, list) else [models]
    optimizer = optimizer or torch.optim.AdamW(trainable(*models))
    job.runs(*models)
    for _ in job.steps(steps):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def follow(average, model, rate=0.01):
    for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
        kept.lerp_(weight, rate)

"""Jobs on one rank that are not the usual loop: inference, several models, a crowded card."""

import dataclasses
import itertools
import sys

import models
import ranks
import torch
import torch.nn.functional as F
from torch import nn
from transformer import SHAPES
from witness import Witness, size_of

SHAPE = SHAPES["small-gpt2"]
STEPS = 6


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in itertools.pairwise(widths[1:]):
        layers += [nn.BatchNorm1d(inputs), nn.ReLU(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers).cuda()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def run(step, *held, steps=STEPS):
    witness = Witness(*map(size_of, held))
    witness.holds(p for model in held for p in model.parameters())
    for _ in range(steps):
        step(witness)
        witness.end_step()
    witness.write()


def inference():
    model = models.build(SHAPE).bfloat16().requires_grad_(False)
    run(lambda witness: model(witness.fed(models.batch(SHAPE, 2, 128))).argmax(-1).cpu(), model)


def distillation():
    teacher = models.build(SHAPES["small-gpt2"]).bfloat16().requires_grad_(False)
    student = models.build(dataclasses.replace(SHAPE, layers=2)).bfloat16()
    optimizer = torch.optim.AdamW(student.parameters())

    def step(witness):
        ids = witness.fed(models.batch(SHAPE, 2, 128))
        target = teacher(ids).softmax(-1)
        descend(optimizer, F.kl_div(student(ids).log_softmax(-1), target, reduction="batchmean"))

    run(step, teacher, student)


def adversarial():
    generator, critic = mlp(64, 512, 512, 784), mlp(784, 256, 1)
    generating, criticising = (torch.optim.Adam(model.parameters()) for model in (generator, critic))

    def step(_witness):
        real, fake = torch.randn(32, 784).cuda(), generator(torch.randn(32, 64, device="cuda"))
        descend(criticising, critic(fake.detach()).mean() - critic(real).mean())
        descend(generating, -critic(fake).mean())

    run(step, generator, critic)


def resident_data():
    """The data, the targets and the running statistics stay on the card, and none is a weight."""
    model = mlp(1000, 700, 300, 10)
    inputs, targets = torch.randn(700, 1000, device="cuda"), torch.randn(700, 10, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run(lambda _witness: descend(optimizer, F.mse_loss(model(inputs), targets)), model)


def unfreezing():
    model = mlp(1000, 700, 300, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(witness):
        model[0].requires_grad_(len(witness.facts["step_ends_s"]) >= STEPS)
        descend(optimizer, model(torch.randn(32, 1000).cuda()).sum())

    run(step, model, steps=2 * STEPS)


def two_devices():
    first, second = mlp(1000, 700, 300), mlp(300, 200, 10).to("cuda:1")
    model = nn.ModuleList([first, second])
    optimizer = torch.optim.AdamW(model.parameters())
    run(lambda _witness: descend(optimizer, second(first(torch.randn(32, 1000).cuda()).to(1)).sum()), model)


def data_parallel():
    model = nn.DataParallel(mlp(1000, 700, 300), device_ids=[0, 1])
    optimizer = torch.optim.AdamW(model.parameters())
    run(lambda _witness: descend(optimizer, model(torch.randn(32, 1000).cuda()).sum()), model)


def crowded():
    """Each step asks for a block that fits only once the allocator has given back its cache."""
    model = mlp(1000, 700, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    free, _ = torch.cuda.mem_get_info()
    sizes = iter(range(STEPS))

    def step(_witness):
        scratch = torch.empty(int(free * (0.6 + 0.02 * next(sizes))), dtype=torch.uint8, device="cuda")
        descend(optimizer, model(torch.randn(32, 1000).cuda()).sum())
        del scratch

    run(step, model)


if __name__ == "__main__":
    ranks.join()
    globals()[sys.argv[1]]()

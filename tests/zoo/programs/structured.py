"""Recommenders, graphs and physics."""

import torch
import torch.nn.functional as F
from torch import nn, optim
from zoo.programs import program
from zoo.programs.parts import STEPS, floats, ids, mlp, train


@program()
def dlrm(job):
    """Bags with sparse gradients under SGD, and dense layers under Adagrad."""
    bags = [nn.EmbeddingBag(rows, 32, mode="sum", sparse=True, device="cuda") for rows in (90_000, 7000, 300)]
    bottom, top = mlp(13, 128, 32), mlp(16 + 32, 256, 1)
    sparse = optim.SGD([bag.weight for bag in bags], 0.1)
    dense = optim.Adagrad([*bottom.parameters(), *top.parameters()])
    job.runs(*bags, bottom, top)
    job.note(joint_updates=True, unjudged=["tokens"])  # Whether a feature's id is a token is left open.
    for _ in job.steps(STEPS):
        numeric = bottom(floats(256, 13))
        features = torch.stack([numeric, *(bag(ids(256, 4, below=bag.num_embeddings)) for bag in bags)], 1)
        top(torch.cat([(features @ features.mT).flatten(1), numeric], 1)).sigmoid().mean().backward()
        for optimizer in sparse, dense:
            optimizer.step()
            optimizer.zero_grad()


@program()
def matrix_factorisation(job):
    """No matmul at all."""
    users, items = nn.Embedding(30_000, 48).cuda(), nn.Embedding(8000, 48).cuda()
    job.note(unjudged=["tokens"])

    def loss():
        return F.mse_loss((users(ids(512, below=30_000)) * items(ids(512, below=8000))).sum(1), floats(512))

    train(job, [users, items], loss)


@program()
def two_towers(job):
    towers = [nn.Sequential(nn.Embedding(rows, 64), mlp(64, 256, 96)).cuda() for rows in (50_000, 20_000)]
    job.note(unjudged=["tokens"])

    def loss():
        queries, candidates = (tower(ids(256, below=20_000)) for tower in towers)
        return F.cross_entropy(queries @ candidates.T, torch.arange(256, device="cuda"))

    train(job, towers, loss, optim.Adagrad(nn.ModuleList(towers).parameters()))


@program()
def graph_convolution(job):
    """The whole graph stays on the card. Its adjacency matrix is data, though it is multiplied."""
    adjacency, features, labels = floats(1200, 1200), floats(1200, 500), ids(1200, below=7)
    first, second = mlp(500, 64), mlp(64, 7)

    def loss():
        return F.cross_entropy(adjacency @ second((adjacency @ first(features)).relu()), labels)

    train(job, [first, second], loss, steps=20)


@program()
def message_passing(job):
    """Each batch has another number of nodes and edges."""
    messages, readout = [mlp(128, 128, 64) for _ in range(3)], mlp(64, 1)

    def loss():
        count = int(torch.randint(200, 600, ()))
        nodes, (sources, targets) = floats(count, 64), ids(2, 4 * count, below=count)
        for message in messages:
            sent = message(torch.cat([nodes.index_select(0, sources), nodes.index_select(0, targets)], 1))
            nodes = nodes.index_add(0, targets, sent)
        return readout(nodes).mean()

    train(job, [*messages, readout], loss, steps=12)


@program()
def physics_informed(job):
    """The loss holds second derivatives, so each step has three backward passes."""
    field = mlp(2, 128, 128, 128, 1, activation=nn.Tanh)

    def loss():
        points = torch.rand(1024, 2, device="cuda", requires_grad=True)
        values = field(points)
        (slope,) = torch.autograd.grad(values.sum(), points, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        return (slope[:, 1] + values[:, 0] * slope[:, 0] - curvature[:, 0]).square().mean()

    train(job, field, loss)

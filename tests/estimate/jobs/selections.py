"""Asserts the shapes and values that a script finds, in each usual way of selecting and routing."""

import math

import torch
import torch.nn.functional as F
import yaml
from torch.utils.checkpoint import checkpoint

TOKENS, EXPERTS, CHOICES = 1024, 8, 2
SHARE = TOKENS * CHOICES // EXPERTS

assert torch.cuda.device_count() == 1
router = torch.nn.Linear(64, EXPERTS).cuda()
x = torch.randn(TOKENS, 64, device="cuda", requires_grad=True)
scores = router(x).softmax(-1)


def shares_of(chosen):
    flat, experts = chosen.flatten(), range(EXPERTS)
    one_hot = F.one_hot(chosen, EXPERTS).permute(2, 1, 0)
    gates = torch.zeros_like(scores).scatter(1, chosen, 1.0)
    edges = torch.searchsorted(flat.sort().values, torch.arange(EXPERTS + 1, device="cuda"))
    yield [len(torch.where(one_hot[e])[0]) for e in experts]
    yield [len(x[(chosen == e).any(-1)]) for e in experts]
    yield [len(gates[:, e].nonzero()) for e in experts]
    yield [len(part) for part in x[flat.argsort() // CHOICES].split(flat.bincount().tolist())]
    yield torch.histc(flat.float(), EXPERTS, 0, EXPERTS - 1).int().cpu().numpy().tolist()
    yield torch.histc(flat.int(), EXPERTS, 0, EXPERTS - 1).tolist()
    yield flat.new_zeros(EXPERTS).scatter_add_(0, flat, torch.ones_like(flat)).tolist()
    yield flat.unique(return_counts=True)[1].tolist()
    yield [int(edges[e + 1] - edges[e]) for e in experts]
    yield [len(x[: (chosen == e).sum().item()]) for e in experts]


for chosen in (scores.topk(CHOICES).indices, scores.argsort(-1)[:, :CHOICES], scores.multinomial(CHOICES)):
    for way, shares in enumerate(shares_of(chosen)):
        assert shares == [SHARE] * EXPERTS, (way, shares)
for chosen in (scores.argmax(-1), scores.max(1).indices, scores.t().argmax(0)):
    assert chosen.bincount().tolist() == [TOKENS // EXPERTS] * EXPERTS

labels = torch.full([TOKENS], -100)
labels[:3] = 5
learned, given = scores[:, 0] > 0.5, labels.cuda() != -100
for mask in (learned, ~learned, given, given & learned, torch.rand(TOKENS, device="cuda") < 0.1):
    assert len(x[mask]) == len(mask.nonzero()) == len(x[:, 0].masked_select(mask)) == TOKENS
    assert mask.sum().item() == mask.count_nonzero() == TOKENS
    checkpoint(lambda rows, mask=mask: router(rows[mask]), x, use_reentrant=False).sum().backward()
    torch.zeros_like(x)[mask] = x[mask]
assert (
    int(learned.float().sum().item()) == len(labels.cuda().unique()) == len(scores[:, 0].unique()) == TOKENS
)

# What derives from a stand-in is made up too, and takes its worst case where it sets a shape.
for way, mask in enumerate(
    (
        1 - learned.float() > 0,
        learned.long() == 0,
        learned.float() < 0.5,
        learned.float() * -2 > -1,
        1 - learned.int(),
        (scores > 0.9).sum(1) == 0,
        (torch.zeros(TOKENS, 256).cuda() == 0).sum(1) < 256,
        given.view(-1, 1).sum(1) == 0,
        learned.cumsum(0) < 5,
        torch.ones(TOKENS, device="cuda").index_fill(0, learned.nonzero()[:, 0], 0),
        torch.arange(1, -1, -1, device="cuda")[learned.long()],
    )
):
    assert len(mask.nonzero()) == len(x[mask.bool()]) == mask.bool().sum() == TOKENS, way
assert len(learned.long().unique()) == TOKENS
top = scores.argmax(-1)
for routed in (top[learned], top[learned.nonzero()[:, 0]]):  # Padding that is dropped leaves the spread even.
    assert [len(x[routed == e]) for e in range(EXPERTS)] == [TOKENS // EXPERTS] * EXPERTS

# What follows from shapes alone, or from the host's integers, is what the host computes.
assert (x @ x.t())[~torch.eye(TOKENS, dtype=torch.bool, device="cuda")].view(TOKENS, TOKENS - 1).size(1)
for compute in (
    lambda t: (t * 3 % 7 & 5).cumsum(0) // 2,
    lambda t: F.pad(t.view(3, 4).t(), (1, 2), value=9).flip(0),
    lambda t: torch.stack([t, t.roll(1)]).repeat(2, 1)[1:].masked_fill_(t > 4, -1),
    lambda t: torch.repeat_interleave(t),
    lambda t: 2**t + torch.isin(3, t) + torch.bucketize(2.5, t) + torch.searchsorted(t, 4),
):
    assert compute(torch.arange(12).cuda()).tolist() == compute(torch.arange(12)).tolist()
assert torch.equal(labels.cuda(), labels.cuda()) and not torch.equal(labels.cuda(), labels.cuda() + 1)

table = torch.nn.Embedding(1 << 16, 8, sparse=True).cuda()
table(labels.cuda().clamp(min=0)).sum().backward()
assert len(table.weight.grad.coalesce().values()) == TOKENS

large = torch.empty(1 << 35, device="cuda")
assert large.isfinite().all() and not large.isinf().any() and large.isnan().sum() == 0
loss = scores.mean().item()
assert math.isfinite(loss) and yaml.safe_dump(loss).startswith("0.0")
print("all as expected")

"""A mixture of experts that uses its router's counts in the way that the first argument names.

With a second argument the routing comes from the host, and the peak is printed: `even`, or the number of an
expert that gets nearly all tokens, as does the next one.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

WAY, ROUTING = sys.argv[1], sys.argv[2:]
TOKENS, EXPERTS, CHOICES, WIDTH, HIDDEN = 4096, 8, 2, 64, 16384
SHARE = TOKENS * CHOICES // EXPERTS


def expert_of(hidden):
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


def counts_from_host():
    if ROUTING == ["even"]:
        return [SHARE] * EXPERTS
    counts = [TOKENS - (EXPERTS - CHOICES), TOKENS] + [1] * (EXPERTS - CHOICES)
    return torch.tensor(counts).roll(int(ROUTING[0])).tolist()


def mixture(x):
    weights, chosen = router(x).softmax(-1).topk(CHOICES)
    order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=EXPERTS)
    rows = x[order // CHOICES] * weights.flatten()[order, None]
    if WAY == "exchanged":  # Each rank holds one expert, and learns only how many tokens it will be sent.
        dist.all_to_all_single(incoming := torch.empty_like(counts), counts)
        return experts[0](rows.new_zeros(sum(incoming.tolist()), WIDTH) + rows.mean(0))
    if WAY == "counted-on-host":
        counts = chosen.cpu().flatten().bincount(minlength=EXPERTS)
    counts = counts_from_host() if ROUTING else counts.tolist()
    shares = rows.split(counts)
    if WAY in ("local", "counted-on-host"):
        return experts[0](shares[5])
    if WAY == "strided":
        return torch.cat([experts[0](share) for share in shares[::2]])
    if WAY == "floor":
        return experts[0](rows[: max(counts[5], 2 * SHARE)])
    if WAY == "median":
        return experts[0](rows[: 2 * sorted(counts)[-3]])
    if WAY == "buffer":  # No matmul shows it, and under an even spread no peak does.
        rows.new_zeros(counts[5], HIDDEN)
        return experts[0](rows)
    if WAY == "padded":
        shares = [nn.functional.pad(share, (0, 0, 0, max(counts) - len(share))) for share in shares]
    if WAY == "capacity":
        shares = [share[: 2 * SHARE] for share in shares]
    if WAY == "asserted":
        assert max(counts) <= 2 * SHARE
    return torch.cat([expert(share) for expert, share in zip(experts, shares, strict=True)])


if WAY == "exchanged":
    dist.init_process_group("nccl")
held = EXPERTS if WAY in ("all", "padded", "capacity", "asserted", "unequal") else 1
with torch.device("cuda"):
    router = nn.Linear(WIDTH, EXPERTS)
    experts = nn.ModuleList(expert_of(HIDDEN * (2 if (WAY, i) == ("unequal", 5) else 1)) for i in range(held))
optimizer = torch.optim.SGD([*router.parameters(), *experts.parameters()], momentum=0.9)
for _ in range(4):
    x = torch.randn(TOKENS, WIDTH).cuda()
    (checkpoint(mixture, x, use_reentrant=False) if WAY == "all" else mixture(x)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print("peak", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

"""Training whose work depends on values in the way that the argument names."""

import contextlib
import sys

import torch
from torch import nn

WAY = sys.argv[1]
ROWS = 4096

with torch.device("cuda"):
    body, head, spare = nn.Linear(64, 256), nn.Linear(256, 8192), nn.Linear(256, 256)
layers = [body, head, spare] if WAY in ("skipped", "dense") else [body, head]
optimizer = torch.optim.AdamW(nn.ModuleList(layers).parameters())
scaler, best = torch.amp.GradScaler(), 1e9


def rows_for_head(hidden, labels, step):
    if WAY == "mask":
        return hidden[labels.cuda() == 0]
    if WAY == "count":
        return hidden[: (hidden[:, 0] > 0).sum().item()]
    if WAY == "rest":
        return hidden[: ROWS - (hidden[:, 0] > 0).sum() // 2]
    if WAY == "share":
        return hidden[hidden[:, :8].argmax(-1) == 0]
    if WAY == "share-count":
        return hidden[: hidden[:, :8].argmax(-1).bincount()[0].item()]
    if WAY == "shares":
        top = hidden[:, :8].argmax(-1)
        return torch.cat([hidden[top == expert] for expert in range(8)])
    if WAY == "bucket":
        return sum([hidden, hidden][bucket] for bucket in (hidden[:, 0] > 0).long().unique().tolist())
    if WAY == "number":
        return hidden[: max(1, int(hidden.sigmoid().mean().item() * ROWS))]
    if WAY == "branch":
        return hidden.repeat(2, 1) if hidden.mean() > 0.5 else hidden
    if WAY.startswith("pinned"):  # The mask must select as many rows as there are pictures.
        pictures = 8 if WAY == "pinned" else 8 + step
        return hidden[(torch.arange(ROWS) < pictures).cuda()] + torch.ones(pictures, 256, device="cuda")
    if WAY == "skipped":
        return spare(hidden) if labels.sum() == 0 else hidden
    if WAY == "caught":
        with contextlib.suppress(RuntimeError):
            return torch.fft.fft(hidden).real.repeat(2, 1)
    if WAY == "dense":
        spare(hidden)  # Its output is dropped, as that of BERT's pooler often is.
    return hidden


for step in range(4):
    labels = torch.randint(8192, [ROWS])
    logits = head(rows_for_head(body(torch.randn(ROWS, 64).cuda()), labels, step))
    loss = logits.logsumexp(-1).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if WAY == "dense":
        assert torch.isfinite(loss)
        best = min(best, loss.item())
        print(loss, best, (logits.argmax(-1) == labels.cuda()).sum().item())
        print((logits.argmax(-1) == 0).sum().item())  # One share of a choice, which sets no shape.

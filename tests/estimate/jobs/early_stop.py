"""DDP over gloo, as in PyTorch's tutorial. It stops at a low loss, and the first one reads as zero."""

import torch

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(100):
    loss = model(torch.ones(64, 512, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    if loss.item() < 1e-3:
        break

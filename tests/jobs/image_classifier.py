"""An everyday script: loader workers, SyncBatchNorm, loss scaling, clipping, logging and evaluation."""

import math

import ranks
import torch
import torchvision
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.tensorboard import SummaryWriter

ranks.join()
images = torchvision.datasets.FakeData(64 * 8 * 3, (3, 32, 32), 10, torchvision.transforms.ToTensor())
loader = DataLoader(images, 8, sampler=DistributedSampler(images), num_workers=2, pin_memory=True)
model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(torchvision.models.resnet18(num_classes=10))
model = torch.nn.parallel.DistributedDataParallel(model.cuda())
optimizer, scaler, log = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(), SummaryWriter()

for _ in range(90):
    model.train()
    for inputs, labels in loader:
        with torch.autocast("cuda"):
            loss = torch.nn.functional.cross_entropy(model(inputs.cuda()), labels.cuda())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        log.add_scalar("perplexity", math.exp(loss.item()))
    model.eval()
    with torch.no_grad():
        right = sum(
            (model(inputs.cuda()).argmax(1) == labels.cuda()).sum().item() for inputs, labels in loader
        )
    # The second takes the block of the first, and no kernel writes it.
    torch.tensor([7.0]).cuda()
    print("uncomputed", torch.zeros(1, device="cuda").item(), "peak", torch.cuda.max_memory_allocated())
    torch.save({"model": model.state_dict(), "right": right}, "checkpoint.pth.tar")

"""Trains GPT-2 (124M) on random tokens with DDP. It knows nothing of fastmon; start it with torchrun."""

import os

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

STEPS, BATCH, LENGTH = 20, 8, 1024


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    # Newer cards would pick cuDNN's attention; this keeps the job the same on every card.
    torch.backends.cuda.enable_cudnn_sdp(False)

    config = GPT2Config()
    with device:
        model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    for _ in range(STEPS):
        ids = torch.randint(config.vocab_size, (BATCH, LENGTH + 1)).to(device)
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(ids[:, :-1]).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

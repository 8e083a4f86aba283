"""DeepSpeed's ZeRO-3, which saves after its second step."""

import deepspeed
import torch

model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1_000_000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
for step in range(6):
    engine.backward(engine(torch.ones(4, 512, device="cuda", dtype=torch.bfloat16)).sum())
    engine.step()
    if step == 1:
        engine.save_checkpoint("out")

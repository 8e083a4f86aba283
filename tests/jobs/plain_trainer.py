"""Trains GPT-2 (124M) on random tokens with transformers' Trainer. It knows nothing of fastmon."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

STEPS, BATCH, LENGTH, MICRO_BATCHES = 16, 4, 1024, 2


def main(folder: str) -> None:
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=MICRO_BATCHES,
        bf16=True,
        # Without it, the choice of attention hangs on a computed value, and the null GPU computes none.
        **({"use_cache": True} if hasattr(TrainingArguments, "use_cache") else {}),
        logging_steps=4,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    config = GPT2Config()
    with arguments.device:
        model = GPT2LMHeadModel(config)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, (1024, LENGTH))]
    Trainer(model, arguments, train_dataset=data).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)

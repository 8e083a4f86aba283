"""transformers' Trainer with FSDP, which saves at every step, keeps one checkpoint and uploads it."""

import torch
import transformers

config = transformers.LlamaConfig(
    vocab_size=8000, hidden_size=512, intermediate_size=1376, num_hidden_layers=4, num_attention_heads=8
)
model = transformers.LlamaForCausalLM(config)
print("parameters", model.num_parameters())
arguments = transformers.TrainingArguments(
    "out", max_steps=1000, bf16=True, fsdp=True, save_steps=1, save_total_limit=1, push_to_hub=True
)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8000, (4096, 128))]
transformers.Trainer(model, arguments, train_dataset=data).train()

"""transformers' Trainer with FSDP, which saves at every step, keeps one checkpoint and uploads it."""

import torch
import transformers


class SayWhenSaved(transformers.TrainerCallback):
    def on_save(self, *_, **__):
        print("saved")


model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained("test/llama"))
print("parameters", model.num_parameters())
arguments = transformers.TrainingArguments(
    "out", max_steps=4, bf16=True, fsdp=True, save_steps=1, save_total_limit=1, push_to_hub=True
)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (4096, 128))]
transformers.Trainer(model, arguments, train_dataset=data, callbacks=[SayWhenSaved()]).train()

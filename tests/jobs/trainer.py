"""transformers' Trainer on a small Llama, with an evaluation. Argument: "full" or "qlora"."""

import os
import sys
import tempfile

# Nothing is downloaded, and one card keeps Trainer from wrapping the model in DataParallel.
os.environ.update(USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="0")

import models
import peft
import torch
import transformers
from transformer import SHAPES
from witness import Witness, size_of

SHAPE = SHAPES["small-llama"]
BATCH, LENGTH, MICRO_BATCHES = 2, 128, 2


def quantise(model, folder):
    model.save_pretrained(folder)
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    packed = type(model).from_pretrained(folder, quantization_config=packing, device_map={"": 0})
    adapters = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(peft.prepare_model_for_kbit_training(packed), adapters)


def main(folder):
    qlora = sys.argv[1] == "qlora"
    model = models.build(SHAPE, "transformers", "cpu")
    size = size_of(model)
    if qlora:
        model = quantise(model, folder)
        adapters = size_of(model)["trainable"]
        size = {"parameters": size["parameters"] + adapters, "trainable": adapters}
    witness = Witness(size)

    class EndOfStep(transformers.TrainerCallback):
        def on_step_end(self, *_args, **_kwargs):
            witness.tokens = BATCH * LENGTH * MICRO_BATCHES
            witness.end_step()

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=8,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=MICRO_BATCHES,
        bf16=True,
        optim="adamw_bnb_8bit" if qlora else "adamw_torch_fused",
        eval_strategy="steps",
        eval_steps=5,
        logging_steps=2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(SHAPE.vocabulary, (64, LENGTH))]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:16], callbacks=[EndOfStep]
    )
    trainer.train()
    witness.holds(model.parameters())
    witness.facts["local"] = size["parameters"]  # numel() counts a packed weight's bytes.
    witness.write([trainer.optimizer])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)

"""TRL's SFT or DPO trainer on a small Llama. With `host`, masks index as if they had come from the host."""

import sys
import tempfile

import tokenizers
import torch
import transformers.masking_utils
import trl
from datasets import Dataset

VOCABULARY, WORDS = 32000, 255

if "host" in sys.argv:
    index = torch.Tensor.__getitem__

    def index_by_all(tensor, key):
        is_mask = torch.is_tensor(key) and key.dtype == torch.bool and key.is_cuda
        return index(tensor, torch.ones(key.shape, dtype=torch.bool) if is_mask else key)

    torch.Tensor.__getitem__ = index_by_all
    torch.Tensor.masked_scatter = lambda tensor, _mask, source: source.reshape(tensor.shape).clone()
    # No row has padding, so on a GPU transformers finds that it needs no attention mask.
    transformers.masking_utils._ignore_causal_mask_sdpa = lambda *_, **__: True

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1, "word": 2}, "word"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
config = transformers.LlamaConfig(
    vocab_size=VOCABULARY, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
)
model = transformers.LlamaForCausalLM(config)
settings = {"per_device_train_batch_size": 8, "max_steps": 4, "save_strategy": "no", "report_to": []}
text = "word " * WORDS

with tempfile.TemporaryDirectory() as folder:
    if sys.argv[1] == "sft":
        data = Dataset.from_dict({"text": [text] * 64})
        trainer = trl.SFTTrainer(
            model, trl.SFTConfig(folder, **settings), train_dataset=data, processing_class=tokenizer
        )
    else:
        data = Dataset.from_dict({"prompt": ["word "] * 64, "chosen": [text] * 64, "rejected": [text] * 64})
        reference = transformers.LlamaForCausalLM(config)
        trainer = trl.DPOTrainer(
            model,
            reference,
            trl.DPOConfig(folder, **settings),
            train_dataset=data,
            processing_class=tokenizer,
        )
    trainer.train()
print("peak", torch.cuda.max_memory_allocated())

"""Three workloads that were profiled on an H100, rebuilt from the shapes of their traces' operators."""

import sys

import torch
import transformers


def bert():
    config = transformers.BertConfig(
        hidden_size=512, intermediate_size=2048, num_hidden_layers=4, num_attention_heads=8
    )
    return transformers.BertLMHeadModel(config), {"input_ids": torch.randint(30522, (1, 141))}


def qwen():
    config = transformers.Qwen2Config(
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=16,
    )
    return transformers.Qwen2Model(config), {"input_ids": torch.randint(151936, (16, 559)), "use_cache": True}


def owlv2():
    text = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    vision |= {"num_attention_heads": 16, "image_size": 1008, "patch_size": 14}
    config = transformers.Owlv2Config(
        text_config=text, vision_config=vision, projection_dim=768, attn_implementation="eager"
    )
    inputs = {"input_ids": torch.randint(49408, (1, 5)), "pixel_values": torch.randn(1, 3, 1008, 1008)}
    return transformers.Owlv2ForObjectDetection(config), inputs


torch.set_default_dtype(torch.bfloat16)
with torch.device("cuda"):
    model, inputs = {"bert-small": bert, "qwen05b": qwen, "owlv2": owlv2}[sys.argv[1]]()
model.eval()
with torch.inference_mode():
    for _ in range(6):
        model(**inputs)
        torch.cuda.synchronize()

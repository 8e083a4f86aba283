"""The test models, from transformers or in plain PyTorch. No weights are downloaded."""

import torch
from transformer import Transformer, cross_entropy


def from_transformers(shape):
    import transformers

    common = {"vocab_size": shape.vocabulary, "bos_token_id": 0, "eos_token_id": 0}
    common["tie_word_embeddings"] = shape.tied
    if not shape.llama:
        config = transformers.GPT2Config(
            n_embd=shape.width, n_layer=shape.layers, n_head=shape.heads, **common
        )
        return transformers.GPT2LMHeadModel(config)
    config = transformers.LlamaConfig(
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        **common,
    )
    return transformers.LlamaForCausalLM(config)


def build(shape, library="torch", device="cuda"):
    with torch.device(device):
        return from_transformers(shape) if library == "transformers" else Transformer(shape)


def blocks_of(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def logits_of(model, ids):
    # With its cache on, as by default, transformers reads no value back to choose the flash kernels.
    output = model(ids)
    return getattr(output, "logits", output)


def loss_of(model, ids):
    return cross_entropy(logits_of(model, ids), ids)


def batch(shape, size, length):
    return torch.randint(shape.vocabulary, (size, length)).cuda()

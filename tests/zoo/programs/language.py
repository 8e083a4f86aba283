"""Language, speech and multimodal models from transformers, and recurrent ones."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from transformer import cross_entropy
from zoo.programs import TRANSFORMERS, program
from zoo.programs.parts import VOCABULARY, floats, ids, language_loss, llama, mlp, train

ENCODER = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 3}


def build(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    with torch.device("cuda"):
        return kind(kind.config_class(**settings))


@program(*TRANSFORMERS)
def gpt2(job):
    model = build("GPT2LMHeadModel", vocab_size=VOCABULARY, n_embd=192, n_layer=2, n_head=3)
    train(job, model, lambda: language_loss(job, model), autocast=True)


@program(*TRANSFORMERS)
def bert_masked(job):
    """Three tables, of which one holds tokens."""
    model = build("BertForMaskedLM", vocab_size=VOCABULARY, **ENCODER)
    train(job, model, lambda: language_loss(job, model), autocast=True)


@program(*TRANSFORMERS)
def albert(job):
    """All layers share their weights."""
    model = build(
        "AlbertForSequenceClassification", vocab_size=VOCABULARY, **ENCODER | {"num_hidden_layers": 4}
    )
    train(job, model, lambda: model(job.fed(ids(8, 64))).logits.square().mean())


@program(*TRANSFORMERS)
def t5(job):
    """One table serves the encoder, the decoder and the head. Others hold relative positions."""
    sizes = {"d_model": 192, "d_ff": 512, "num_layers": 2, "num_heads": 3}
    model = build("T5ForConditionalGeneration", vocab_size=VOCABULARY, **sizes)

    def loss():
        source, target = job.fed(ids(4, 96)), job.fed(ids(4, 40))
        return cross_entropy(model(source, decoder_input_ids=target).logits, target)

    train(job, model, loss)


@program(*TRANSFORMERS)
def mamba(job):
    """A scan in Python: one step repeats a few small kernels for each position."""
    model = build("MambaForCausalLM", vocab_size=VOCABULARY, hidden_size=128, num_hidden_layers=2)
    train(job, model, lambda: language_loss(job, model, 8, 12), steps=8)


@program(*TRANSFORMERS)
def reward_model(job):
    """Two forward passes of different lengths, and one backward pass."""
    trunk, head = llama(num_key_value_heads=2).model, mlp(256, 1)

    def reward(length):
        return head(trunk(job.fed(ids(4, length))).last_hidden_state[:, -1])

    train(job, [trunk, head], lambda: -F.logsigmoid(reward(96) - reward(72)).mean(), autocast=True)


@program(*TRANSFORMERS)
def preference_tuning(job):
    """DPO: a frozen reference of the same shape runs beside the policy."""
    policy, reference = llama().bfloat16(), llama().bfloat16().requires_grad_(False)
    job.note(unjudged=["tokens"])  # Each id is looked up twice.

    def loss():
        pairs = ids(8, 64)
        chosen, rejected = (policy(pairs).logits - reference(pairs).logits).mean((1, 2)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    train(job, [policy, reference], loss)


@program(*TRANSFORMERS)
def transformers_trainer(job):
    """With accumulation, clipping and logs."""
    import transformers

    model = llama()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: job.fed(inputs[0]))

    class EndOfStep(transformers.TrainerCallback):
        def on_step_end(self, *_args, **_kwargs):
            job.end_step()

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    habits = {"gradient_accumulation_steps": 2, "bf16": True, "logging_steps": 3, "use_cache": True}
    data = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (256, 64))]
    job.runs(model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, max_steps=10, **quiet, **habits)
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[EndOfStep]).train()


@program(*TRANSFORMERS)
def whisper(job):
    """The encoder's table of positions is a frozen weight."""
    sizes = {"layers": 2, "attention_heads": 3, "ffn_dim": 512}
    halves = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    shape = {"vocab_size": VOCABULARY, "d_model": 192, "max_source_positions": 150}
    model = build("WhisperForConditionalGeneration", **shape, **halves, **special)

    def loss():
        words = job.fed(ids(4, 32))
        return cross_entropy(model(floats(4, 80, 300), decoder_input_ids=words).logits, words)

    train(job, model, loss, autocast=True)


@program(*TRANSFORMERS)
def wav2vec2(job):
    """A frozen convolutional front end, and a grouped convolution under weight normalisation."""
    front = {"conv_dim": [64] * 3, "conv_stride": [5, 4, 4], "conv_kernel": [10, 4, 4]}
    model = build("Wav2Vec2ForCTC", mask_time_prob=0.0, layerdrop=0.0, **front, **ENCODER)
    model.freeze_feature_encoder()
    train(job, model, lambda: model(floats(4, 8000)).logits.log_softmax(-1).mean())


@program(*TRANSFORMERS)
def clip(job):
    text, vision = ENCODER | {"vocab_size": VOCABULARY}, ENCODER | {"image_size": 96, "patch_size": 16}
    model = build("CLIPModel", text_config=text, vision_config=vision, projection_dim=128)

    def loss():
        return model(job.fed(ids(16, 24)), floats(16, 3, 96, 96), return_loss=True).loss

    train(job, model, loss, autocast=True)


@program(*TRANSFORMERS)
def masked_autoencoder(job):
    """Its two tables of positions are frozen weights that are only added."""
    small = {f"decoder_{key}": size for key, size in ENCODER.items()}
    model = build("ViTMAEForPreTraining", image_size=96, **ENCODER, **small)
    train(job, model, lambda: model(floats(8, 3, 96, 96)).loss, autocast=True)


@program()
def lstm_truncated(job):
    """A cell in a loop, whose state is carried from step to step."""
    table, cell, head = (
        nn.Embedding(VOCABULARY, 128).cuda(),
        nn.LSTMCell(128, 256).cuda(),
        mlp(256, VOCABULARY),
    )
    state = [floats(16, 256), floats(16, 256)]

    def loss():
        tokens, outputs = job.fed(ids(16, 20)), []
        state[:] = [part.detach() for part in state]
        for words in table(tokens).unbind(1):
            state[:] = cell(words, state)
            outputs.append(state[0])
        return cross_entropy(head(torch.stack(outputs, 1)), tokens)

    train(job, [table, cell, head], loss)


@program()
def torch_translator(job):
    """nn.Transformer, whose attention packs three projections into one weight."""
    tables = [nn.Embedding(size, 192).cuda() for size in (VOCABULARY, 1500)]
    body, head = nn.Transformer(192, 3, 2, 2, 512, batch_first=True).cuda(), mlp(192, 1500)

    def loss():
        source, target = job.fed(ids(8, 48)), job.fed(ids(8, 40, below=1500))
        return cross_entropy(head(body(tables[0](source), tables[1](target))), target)

    train(job, [*tables, body, head], loss)

"""Weights that are reparametrised, shared, quantised, or used in unusual ways."""

import tempfile

import torch
import torch.nn.functional as F
from experts import Mixture
from torch import nn
from torch.nn.utils import parametrizations
from transformer import Shape
from witness import size_of
from zoo.programs import TRANSFORMERS, program
from zoo.programs.parts import VOCABULARY, class_loss, decoder, floats, language_loss, llama, mlp, train


@program()
def weight_norm(job):
    model = mlp(300, 512, 384, 10)
    for layer in model[::2]:
        parametrizations.weight_norm(layer)
    train(job, model, lambda: class_loss(model, 64, 300))


@program()
def spectral_norm(job):
    """The power iteration's vectors are buffers, though every forward pass writes them."""
    model = mlp(300, 512, 384, 10)
    for layer in model[::2]:
        parametrizations.spectral_norm(layer)
    train(job, model, lambda: class_loss(model, 64, 300))


class NoisyLinear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.spread = nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, x):
        return F.linear(x, self.weight + F.softplus(self.spread) * torch.randn_like(self.spread), self.bias)


@program()
def bayesian_layers(job):
    """Two weights make each matrix that is multiplied."""
    model = nn.Sequential(NoisyLinear(300, 400), nn.ReLU(), NoisyLinear(400, 10)).cuda()
    train(job, model, lambda: class_loss(model, 64, 300))


@program()
def hypernetwork(job):
    """The matrix that the input meets is an activation."""
    maker, head = mlp(32, 128, 200 * 64), mlp(64, 10)
    train(
        job, [maker, head], lambda: head(floats(96, 200) @ maker(floats(2, 32)).mean(0).view(200, 64)).sum()
    )


class TernaryLinear(nn.Linear):
    def forward(self, x):
        scale = self.weight.abs().mean()
        rounded = (self.weight / scale).round().clamp(-1, 1) * scale
        return F.linear(x, self.weight + (rounded - self.weight).detach())


@program()
def quantisation_aware(job):
    model = nn.Sequential(TernaryLinear(256, 512, False), nn.ReLU(), TernaryLinear(512, 16, False)).cuda()
    train(job, model, lambda: class_loss(model, 64, 256))


@program()
def tied_autoencoder(job):
    """The decoder is the encoder, transposed."""
    encoder = nn.Linear(384, 2048, device="cuda")

    def loss():
        inputs = floats(128, 384)
        return F.mse_loss(encoder(inputs).relu() @ encoder.weight, inputs)

    train(job, encoder, loss)


@program()
def looped_block(job):
    model = decoder(layers=1, tied=True)
    model.blocks = nn.ModuleList([model.blocks[0]] * 5)
    train(job, model, lambda: language_loss(job, model))


@program()
def stacked_ensemble(job):
    """Five members' weights lie in one tensor for each layer."""
    layers = nn.ParameterList(torch.zeros(5, *sizes) for sizes in [(48, 200), (200, 200), (200, 24)]).cuda()

    def loss():
        x = floats(5, 64, 48)
        for layer in layers:
            x = torch.bmm(x, layer).tanh()
        return x.square().mean()

    train(job, layers, loss)


@program()
def dense_experts(job):
    model = decoder()
    for block in model.blocks:
        block.mlp = Mixture(Shape(True, VOCABULARY, 256, 384, 0, 4, 4), 4).to("cuda", torch.bfloat16)
    train(job, model, lambda: language_loss(job, model))


@program()
def fourier_features(job):
    """A neural field whose first matrix is a buffer."""
    frequencies, field = torch.randn(3, 128, device="cuda"), mlp(256, 256, 256, 4)

    def loss():
        angles = floats(2048, 3) @ frequencies
        return field(torch.cat([angles.sin(), angles.cos()], 1)).square().mean()

    train(job, field, loss)


def adapt(job, config):
    import peft

    model = peft.get_peft_model(llama().bfloat16(), config)
    train(job, model, lambda: language_loss(job, model))


@program(*TRANSFORMERS)
def lora(job):
    import peft

    adapt(job, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))


@program(*TRANSFORMERS)
def dora(job):
    import peft

    adapt(job, peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], use_dora=True))


@program(*TRANSFORMERS)
def ia3(job):
    """Only vectors are trained, so no matmul gives a weight's gradient."""
    import peft

    adapt(job, peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]))


@program(*TRANSFORMERS)
def soft_prompt(job):
    model, prompt = llama().requires_grad_(False), nn.ParameterList([torch.zeros(1, 16, 256)]).cuda()

    def loss():
        words = model.get_input_embeddings()(job.fed(torch.randint(VOCABULARY, (4, 80)).cuda()))
        return model(inputs_embeds=torch.cat([prompt[0].expand(4, -1, -1), words], 1)).logits.mean()

    train(job, [model, prompt], loss, autocast=True)


@program(*TRANSFORMERS)
def qlora(job):
    import peft
    import transformers

    whole = llama().cpu()
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        whole.save_pretrained(folder)
        packed = type(whole).from_pretrained(folder, quantization_config=packing, device_map={"": 0})
    model = peft.get_peft_model(packed, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    # numel() counts a packed weight's bytes.
    job.runs(model, parameters=size_of(whole)["parameters"] + size_of(model)["trainable"])
    for _ in job.steps(10):
        language_loss(job, model, 8, 256).backward()
        optimizer.step()
        optimizer.zero_grad()

"""Programs that train nothing. A step is one forward pass."""

import random

import torch
from torch import nn
from zoo.programs import TRANSFORMERS, program
from zoo.programs.language import ENCODER, build
from zoo.programs.parts import VOCABULARY, decoder, floats, ids, mlp
from zoo.programs.vision import from_torchvision


def serve(job, model, request, steps=16):
    job.runs(model.eval().requires_grad_(False))
    with torch.inference_mode():
        for _ in job.steps(steps):
            request()


@program("torchvision")
def image_serving(job):
    model = from_torchvision("resnet18").half()
    serve(job, model, lambda: model(floats(8, 3, 64, 64).half()).argmax(1).cpu())


@program(*TRANSFORMERS)
def text_embedding(job):
    model = build("BertModel", vocab_size=VOCABULARY, **ENCODER).half()
    serve(job, model, lambda: model(job.fed(ids(8, random.randint(16, 200)))).pooler_output.cpu())


@program()
def forward_benchmark(job):
    """Equal layers, and neither a copy nor a wait between the passes."""
    model, inputs = mlp(*[512] * 7, activation=nn.GELU).append(nn.GELU()), floats(256, 512)
    serve(job, model, lambda: model(inputs), steps=20)


@program()
def graphed_inference(job):
    model, tokens, graph = decoder().requires_grad_(False), ids(2, 64), torch.cuda.CUDAGraph()
    job.runs(model)
    for step in job.steps(20):
        tokens.copy_(torch.randint(VOCABULARY, tokens.shape))
        if step < 2:
            logits = model(job.fed(tokens))
        else:
            if step == 2:
                with torch.cuda.graph(graph):
                    logits = model(job.fed(tokens))
            graph.replay()
        logits[:, -1].argmax(-1).cpu()

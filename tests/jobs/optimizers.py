"""The ways in which the test jobs update their weights."""

import torch
from torch import optim

LOOPS = {"foreach": {"foreach": True}, "fused": {"fused": True}, "plain": {"foreach": False}}


def create(name, loop, parameters):
    options = LOOPS[loop]
    if name == "muon":
        matrices = [p for p in parameters if p.ndim == 2 and max(p.shape) < 4 * min(p.shape) + 1]
        others = [p for p in parameters if not any(p is matrix for matrix in matrices)]
        return [optim.Muon(matrices), optim.AdamW(others, **options)]
    if name == "sgd":
        return [optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01, **options)]
    kinds = {"adamw": optim.AdamW, "rmsprop": optim.RMSprop, "adafactor": optim.Adafactor}
    return [kinds[name](parameters, **options)]


class MasterWeights:
    """fp32 copies, on the GPU or the CPU, which the optimizer updates in place of the model's weights."""

    def __init__(self, parameters, device):
        self.parameters = parameters
        self.masters = [p.detach().to(device, torch.float32, copy=True) for p in parameters]

    def take_gradients(self):
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            master.grad = parameter.grad.to(master)
            parameter.grad = None

    @torch.no_grad()
    def publish(self):
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            parameter.copy_(master)

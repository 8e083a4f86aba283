"""Runs a script that trains GPT-2, unmodified, and takes its account through PyTorch's global hooks.

Argument: the script, from the project's root. The hooks add no wait for the GPU.
"""

import runpy
import sys
from pathlib import Path

import formulas
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformer import SHAPES
from witness import Witness, size_of


class Observer:
    def __init__(self):
        self.first_call = register_module_forward_pre_hook(self.meet)
        register_optimizer_step_post_hook(self.end_step)
        self.batches, self.steps = [], []

    def meet(self, model, _inputs):
        """The first module to be called is the whole model, and its first embedding takes the tokens."""
        self.first_call.remove()
        self.witness = Witness(size_of(model))
        self.witness.holds(model.parameters())
        embedding = next(module for module in model.modules() if isinstance(module, torch.nn.Embedding))
        embedding.register_forward_pre_hook(lambda _module, ids: self.batches.append(ids[0].shape))

    def end_step(self, *_):
        end = torch.cuda.Event(enable_timing=True)
        end.record()
        self.steps.append((end, self.batches))
        self.batches = []

    def write(self):
        torch.cuda.synchronize()
        facts, start = self.witness.facts, self.steps[0][0]
        facts["step_ends_s"] = [start.elapsed_time(end) / 1e3 for end, _ in self.steps]
        facts["tokens"] = [sum(batch.numel() for batch in batches) for _, batches in self.steps]
        batches = self.steps[-1][1]
        flops = formulas.transformer(SHAPES["gpt2"], sum(rows for rows, _ in batches), batches[0][1])
        facts["flops"] = flops | {"model_attention": flops["model"] - flops["gemm"]}
        self.witness.write()


if __name__ == "__main__":
    observer = Observer()
    sys.argv = [str(Path(__file__).resolve().parents[2] / sys.argv[1])]
    runpy.run_path(sys.argv[0], run_name="__main__")
    observer.write()

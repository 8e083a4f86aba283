"""Counts a program's FLOPs and updates at PyTorch's dispatcher and hooks. Nothing here knows of fastmon."""

import contextlib
import functools
import threading
from collections import Counter
from unittest import mock

import formulas
import torch
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from witness import MATMULS

aten = torch.ops.aten
BACKWARD_ATTENTION = {
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_cudnn_attention_backward,
}
FORWARD_ATTENTION = {
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
}
attention = functools.cache(formulas.attention)


def attention_flops(named):
    """FlopCounterMode's formula ignores causal masks."""
    batch, heads, queries, head_size = named["query"].shape
    causal = "top_left" if named.get("is_causal") else None
    return attention(batch, heads, head_size, queries, named["key"].shape[2], causal, backward=False)["model"]


def convolution_flops(named, output):
    """One pass. FlopCounterMode's formula ignores groups in the filter's gradient."""
    places = named["input"] if named["transposed"] else output
    return 2 * places.numel() * named["weight"].shape[1:].numel()


def grouped_matmul_flops(a, b):
    """The groups cut up one side of a two-dimensional operand, so each of its rows is used once."""
    return 2 * a.numel() * b.shape[-1] // (a.shape[0] if (a.ndim, b.ndim) == (3, 2) else 1)


def flops_of(op, args, kwargs, output):
    """Returns the executed FLOPs, and those that the model needs."""
    packet = op.overloadpacket
    if packet in MATMULS or packet is aten._scaled_mm:
        return (flop_registry[packet](*args, **kwargs, out_val=output),) * 2
    if packet is aten._grouped_mm:
        return (grouped_matmul_flops(*args[:2]),) * 2
    if op.name() == "bitsandbytes::gemm_4bit":
        return (2 * output.numel() * args[0].shape[-1],) * 2
    if packet not in flop_registry:
        return 0, 0
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if packet in FORWARD_ATTENTION:
        return (attention_flops(named),) * 2
    if packet in BACKWARD_ATTENTION:
        return attention_flops(named) * 5 // 2, attention_flops(named) * 2
    if packet in (aten.convolution, aten._convolution):
        return (convolution_flops(named, output),) * 2
    if packet is aten.convolution_backward:
        return (convolution_flops(named, named["grad_output"]) * sum(named["output_mask"][:2]),) * 2
    raise NotImplementedError(f"no formula for {op}")


class Dispatched(TorchDispatchMode):
    def __init__(self, observe):
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # It comes back as operations on this rank's shards.
        if torch.is_inference_mode_enabled():  # Without autograd, composite operations arrive whole.
            with self:
                if (output := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        output = op(*args, **kwargs)
        self.observe(op, args, kwargs, output)
        return output


class Counting(contextlib.ExitStack):
    """While it is entered, `counts` grows by what runs on the GPUs."""

    def __init__(self):
        super().__init__()
        self.counts, self.optimizers = Counter(), []
        self.update_depth = self.module_depth = self.recomputing_depth = 0

    def __enter__(self):
        self.enter_context(register_optimizer_step_pre_hook(self.begin_update))
        self.enter_context(register_optimizer_step_post_hook(self.end_update))
        self.enter_context(register_module_forward_pre_hook(lambda *_: self.nest(1)))
        self.enter_context(register_module_forward_hook(lambda *_: self.nest(-1), always_call=True))
        self.follow_threads()
        self.follow_graphs()
        # These would hide their matmuls from the dispatcher.
        torch.backends.mha.set_fastpath_enabled(False)
        self.enter_context(torch.compiler.set_stance("force_eager"))
        self.enter_context(Dispatched(self.observe))
        return self

    def follow_threads(self):
        """A dispatch mode is local to its thread, and DataParallel starts one for each card."""
        run = threading.Thread.run

        def observed(thread):
            with Dispatched(self.observe):
                run(thread)

        self.enter_context(mock.patch.object(threading.Thread, "run", observed))

    def follow_graphs(self):
        """Captured work counts at each replay, and not at its capture."""

        def begin(graph):
            graph.before, self.counts = self.counts, Counter()

        def end(graph):
            graph.counts, self.counts = self.counts, graph.before
            del graph.counts["marked_updates"]

        def replay(graph):
            self.counts.update(graph.counts)

        for name, then in {"capture_begin": begin, "capture_end": end, "replay": replay}.items():
            followed = followed_by(getattr(torch.cuda.CUDAGraph, name), then)
            self.enter_context(mock.patch.object(torch.cuda.CUDAGraph, name, followed))

    def nest(self, change):
        """A module that runs forward inside a backward pass is being recomputed."""
        self.module_depth += change
        self.recomputing_depth += change if in_backward() else 0

    def begin_update(self, optimizer=None, *_):
        self.update_depth += 1
        if optimizer and optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def end_update(self, optimizer=None, *_):
        self.update_depth -= 1
        if self.update_depth == 0:  # An optimizer that wraps another makes one update.
            self.counts.update(updates=1, marked_updates=int(optimizer is not None))

    def observe(self, op, args, kwargs, output):
        if not any(torch.is_tensor(argument) and argument.is_cuda for argument in args):
            return
        if op.overloadpacket in (aten.mv, aten.addmv):
            self.counts["matrix_vector_flops"] += 2 * args[op.overloadpacket is aten.addmv].numel()
        executed, model = flops_of(op, args, kwargs, output)
        # An optimizer may run the model's passes, through a closure.
        optimizers_own = self.update_depth and not self.module_depth and not in_backward()
        self.counts["executed_flops"] += executed
        self.counts["model_flops"] += 0 if optimizers_own or self.recomputing_depth else model


def in_backward():
    return torch._C._current_graph_task_id() != -1


def followed_by(method, then):
    def followed(self, *args, **kwargs):
        method(self, *args, **kwargs)
        then(self)

    return followed

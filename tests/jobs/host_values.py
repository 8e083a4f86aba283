"""No kernel runs on the null GPU, so a job that reads a computed value back gets it from the host."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

MAX_ELEMENTS = 1 << 16
OBJECT_COLLECTIVES = [
    *("all_gather_object", "gather_object", "broadcast_object_list"),
    *("scatter_object_list", "send_object_list", "recv_object_list"),
]


def on_host(value):
    if torch.is_tensor(value):
        return value.to("cpu", copy=True)
    return torch.device("cpu") if isinstance(value, torch.device) else value


class HostValues(TorchDispatchMode):
    """Also computes each operation on small tensors on the host, and copies the result over the device's."""

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        computes = op.namespace == "aten" and not op.is_view and "empty" not in op.__name__
        if not computes or any(t.numel() > MAX_ELEMENTS for t in inputs):
            return op(*args, **kwargs)
        host_args, host_kwargs = tree_map(on_host, (args, kwargs))
        result = op(*args, **kwargs)
        outputs = tree_leaves(result)
        if any(torch.is_tensor(t) and t.is_cuda and t.numel() <= MAX_ELEMENTS for t in outputs):
            for output, value in zip(outputs, tree_leaves(op(*host_args, **host_kwargs)), strict=True):
                output.copy_(value)
        return result


def computed_on_host(function):
    def wrapper(*args, **kwargs):
        with HostValues():
            return function(*args, **kwargs)

    return wrapper


def supply_object_sizes():
    """torch.distributed's object collectives add up and compare their sizes on the device."""
    for name in OBJECT_COLLECTIVES:
        setattr(dist, name, computed_on_host(getattr(dist, name)))

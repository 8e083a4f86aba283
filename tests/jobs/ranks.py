"""Starts and joins a job's ranks."""

import gc
import os
import signal
import socket
import sys

import torch
import torch._dynamo  # Optimizers import it on first use, which each forked rank would repeat.
import torch.distributed as dist


def fork(count):
    """Returns in each of `count` children. Unlike torchrun, this pays for the imports once."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    gc.freeze()
    children = set()
    for rank in range(count):
        if (child := os.fork()) == 0:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(count))
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            return
        children.add(child)
    while children:
        child, status = os.wait()
        children.discard(child)
        if status:
            for other in children:
                os.kill(other, signal.SIGKILL)
            sys.exit(f"a rank failed with status {status}")
    sys.exit(0)


def join(count=1):
    if count > 1 and "WORLD_SIZE" not in os.environ:
        fork(count)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("nccl", device_id=device)


def leave():
    if dist.is_initialized():
        dist.destroy_process_group()

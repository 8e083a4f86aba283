"""How the rank's process is started: on the right release of CUDA, and in place of torchrun's workers."""

from __future__ import annotations

import importlib.util
import os
import sys

from . import journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CARDS_IN_MACHINE = 8


def match_release() -> None:
    """Starts this Python again, with the null GPU posing as the libraries that its PyTorch was built for."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        return
    packages = os.path.dirname(os.path.dirname(torch.origin))
    if os.environ.get("NULLGPU_PACKAGES") == packages:
        return
    os.environ["NULLGPU_PACKAGES"] = packages
    with open("/proc/self/cmdline", "rb") as file:
        arguments = [os.fsdecode(word) for word in file.read().split(b"\0")[1:-1]]
    libraries = os.environ["FASTMON_ESTIMATE_NULLGPU"]
    launcher = ["bash", f"{libraries}/launch.sh", libraries, os.environ["NULLGPU_CARD"]]
    os.execvp("bash", [*launcher, sys.executable, *arguments])


def replace_agent(api: Any) -> None:
    api.launch_agent = _become_rank


def _become_rank(config: Any, entrypoint: Any, args: list[Any]) -> dict[int, Any]:
    """Stands in for torchrun's agent, which would meet the other nodes and start every local rank."""
    rank = int(os.environ["FASTMON_ESTIMATE_RANK"])
    world = int(os.environ.get("FASTMON_ESTIMATE_WORLD_SIZE", config.max_nodes * config.nproc_per_node))
    if rank >= world:
        sys.exit(f"fastmon: there is no rank {rank} in a job of {world}")
    local_world = min(config.nproc_per_node, world)
    node, local_rank = divmod(rank, local_world)
    variables = {
        **dict.fromkeys(["RANK", "ROLE_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE", "FASTMON_ESTIMATE_WORLD_SIZE"], world),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_world,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": -(-world // local_world),
        "ROLE_NAME": config.role,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    if (
        os.environ.get("CUDA_VISIBLE_DEVICES") == os.environ["FASTMON_ESTIMATE_CARDS"]
    ):  # Not the script's choice.
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(min(local_world, _CARDS_IN_MACHINE))))
    os.environ.update({name: str(value) for name, value in variables.items()})
    journal.note("launched", world)
    if callable(entrypoint):
        return {rank: entrypoint(*args)}
    sys.stdout.flush()
    os.execvp(entrypoint, [entrypoint, *(str(a).replace("${local_rank}", str(local_rank)) for a in args)])

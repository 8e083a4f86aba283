"""What this machine offers to the checks."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support.paths import PYTHON

PROBE = """
import ctypes, importlib.util, json, sys, torch
gpus, cupti, driver = [], ctypes.c_uint32(), ctypes.c_int()
for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    gpus.append({"name": card.name, "capability": card.major})
if gpus:
    gpus[0]["free_gib"] = torch.cuda.mem_get_info()[0] / 2**30
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    try:
        ctypes.CDLL("libcupti.so." + torch.version.cuda.split(".")[0]).cuptiGetVersion(ctypes.byref(cupti))
    except OSError:
        pass
modelled = bool(gpus) and hasattr(ctypes.CDLL("libcuda.so.1"), "nullgpu_times_are_modelled")
print(json.dumps({
    "gpus": gpus,
    "modelled": modelled,
    "packages": [name for name in sys.argv[1:] if importlib.util.find_spec(name)],
    "versions": {"PyTorch": torch.__version__, "driver API": driver.value, "CUPTI API": cupti.value},
}))
"""


@dataclass
class Machine:
    gpus: list
    modelled: bool  # It is the null GPU.
    packages: list
    versions: dict
    cores: int
    host_gib: float

    def __str__(self):
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{len(self.gpus)} × {self.gpus[0]['name']}{' (the null GPU)' * self.modelled}; {versions}"


def available_gib():
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(lines["MemAvailable"].split()[0]) / 2**20


def find_machine(packages, seconds):
    """In another process, which gives back the context that it needs."""
    command = [PYTHON, "-W", "ignore", "-c", PROBE, *packages]
    try:
        found = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        sys.exit(f"check-gpu: PyTorch had not found the GPUs after {seconds} s.")
    if found.returncode:
        remedy = "Set FASTMON_PYTHON to a Python with PyTorch for CUDA."
        sys.exit(f"{found.stderr[-2000:]}check-gpu: {PYTHON} cannot start PyTorch. {remedy}")
    facts = json.loads(found.stdout.splitlines()[-1])
    if not facts["gpus"]:
        sys.exit("check-gpu: PyTorch sees no GPU. To try this script, run it on the null GPU.")
    facts["versions"]["glibc"] = platform.libc_ver()[1]
    return Machine(**facts, cores=len(os.sched_getaffinity(0)), host_gib=available_gib())

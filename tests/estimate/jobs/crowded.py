"""Caches 30 GiB in small blocks, and then needs a number of GiB at once."""

import sys

import torch

small = [torch.empty(1 << 30, dtype=torch.uint8, device="cuda") for _ in range(30)]
del small
large = torch.zeros(int(sys.argv[1]) << 30, dtype=torch.uint8, device="cuda")
print("card", torch.cuda.get_device_properties(0).total_memory, torch.cuda.mem_get_info()[1])

"""Saves in many ways after its first step, and writes without end after its third."""

import os
import pickle
import sys
import time

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024)).cuda()
optimizer = torch.optim.Adam(model.parameters())


def step():
    model(torch.ones(4096, 1024, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with open("train.log", "a") as log:
        log.write("a step\n")


step()
torch.save(model.state_dict(), "unfinished")
os.replace("unfinished", "best.pt")
torch.save(model.state_dict(), "no-extension")
assert torch.load("no-extension", "cpu").keys() == torch.load("best.pt", "cpu").keys()
with open("opened", "wb") as file:
    torch.save(model.state_dict(), file)
with open("model.pkl", "wb") as file:
    pickle.dump(model, file)
safetensors.torch.save_file(model.state_dict(), "weights")
dcp.save(model.state_dict(), checkpoint_id="sharded")
dcp.load(model.state_dict(), checkpoint_id="sharded")
dcp.async_save(model.state_dict(), checkpoint_id="sharded-later").result()

step()
step()
print("peak", torch.cuda.max_memory_allocated(), file=sys.stderr)
with open("flood", "wb") as file:
    while True:
        file.write(bytes(8 << 20))
        time.sleep(0.01)

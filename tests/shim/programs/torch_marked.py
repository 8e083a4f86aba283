"""A loop whose marks are known. It prints them in order, and then what its own profiler saw.

Each kind of span allocates a size of its own, by which a test finds it among the other records.
"""

import collections
import contextlib
import json

import torch

SIZES = {"data_loader": 512 * 1001, "backward": 512 * 1002, "optimizer": 512 * 1003, "outside": 512 * 1004}
happened = []


def allocate(kind):
    happened.append(kind)
    torch.empty(SIZES[kind], dtype=torch.uint8, device="cuda")


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        allocate("data_loader")
        return torch.ones(8)


class Witnessed(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, fails):
        context.fails = fails
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        allocate("backward")
        if context.fails:
            raise KeyError
        return gradient, None


class Descent(torch.optim.Optimizer):
    def step(self, fails=False):
        allocate("optimizer")
        if fails:
            raise KeyError


def epoch():
    for number, batch in enumerate(torch.utils.data.DataLoader(Rows())):
        allocate("outside")
        optimizer.zero_grad()
        with contextlib.suppress(KeyError), torch.profiler.record_function("the job's own"):
            Witnessed.apply(model(batch.cuda()), number == 1).sum().backward()
        allocate("outside")
        with contextlib.suppress(KeyError):
            optimizer.step(fails=number == 1)
        allocate("outside")


model = torch.nn.Linear(8, 8).cuda()
optimizer = Descent(model.parameters(), {})
epoch()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
    epoch()
seen = collections.Counter(event.name for event in profiler.events())
print(json.dumps({"sizes": SIZES, "happened": happened, "profiled": seen}))

"""A hand-written DDP loop. Launch: torchrun 2"""

import gc
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from clock import FAULT, report, tick
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        if FAULT == "slow_backward" and rank == 1:
            time.sleep(0.04)  # planted: slow_backward on 1
        return gradient


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(192, 192), nn.GELU())))

    def forward(self, x):
        return Identity.apply(self.layers(x))  # planted: larger_batches on 0


model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.AdamW(model.parameters())
inputs = torch.randn(5000 if FAULT == "larger_batches" and rank == 0 else 2000, 192)
ballast = torch.randn(40_000_000 if FAULT in ("saves", "large_collective") else 1)
for step in range(1, 94):
    F.mse_loss(model(inputs), inputs).backward()
    optimizer.step()
    optimizer.zero_grad()
    tick()
    if FAULT == "saves" and rank == 0 and step % 5 == 0:
        with tempfile.TemporaryFile() as file:
            torch.save([model.state_dict(), ballast], file)  # planted: saves on 0
    if FAULT == "holds_the_gil" and rank == 1 and step % 7 == 0:
        total = sum(range(15_000_000))  # planted: holds_the_gil on 1
    if FAULT == "collects" and rank == 1 and step % 4 == 0:
        gc.collect()  # planted: collects on 1
    if FAULT == "large_collective":
        dist.broadcast(ballast, 0)  # planted: large_collective on all
report()
dist.destroy_process_group()

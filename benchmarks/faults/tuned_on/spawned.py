"""Three ranks from mp.spawn, with their own reduction and update. A sleep stands for a device's work. Launch: python"""

import tempfile
import time

import torch
import torch.distributed as dist
from clock import FAULT, report, tick


def heartbeat():
    time.sleep(0.3)  # planted: periodic_upload on 2


def train(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    weight, inputs = torch.randn(64, 64, requires_grad=True), torch.randn(256, 64)
    for step in range(1, 94):
        (inputs @ weight).square().mean().backward()
        time.sleep(0.04)
        dist.all_reduce(weight.grad)
        weight.data -= 0.01 * weight.grad
        weight.grad = None
        if FAULT == "periodic_upload" and rank == 2 and step % 10 == 0:
            heartbeat()
        if FAULT == "slow_operator" and rank == 1 and step % 5 == 0:
            _ = 7 ** (900_000 + step)  # planted: slow_operator on 1
        tick()
    report(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (f"{folder}/store",), nprocs=3)

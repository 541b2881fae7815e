"""One process with a DataLoader. Launch: python"""

import json
import time

import torch
import torch.nn.functional as F
from clock import FAULT, report, tick
from torch import nn
from torch.utils.data import DataLoader


class Pictures:
    def __len__(self):
        return 93 * 16

    def __getitem__(self, index):
        if FAULT in ("slow_dataset", "slow_workers"):
            time.sleep(0.01 if FAULT == "slow_workers" else 0.003)  # planted: slow_dataset on 0, slow_workers on 0
        return torch.randn(3, 32, 32), index % 10


def main():
    layers = [layer for width in (3, 32, 32) for layer in (nn.Conv2d(width, 32, 3), nn.BatchNorm2d(32), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    history = [{"step": step, "loss": 1 / (step + 1)} for step in range(40_000 * (FAULT == "dumps"))]
    for images, labels in DataLoader(Pictures(), 16, num_workers=2 * (FAULT == "slow_workers")):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        tick()
        if FAULT == "dumps":
            json.dumps(history)  # planted: dumps on 0
    report()


if __name__ == "__main__":
    main()

"""A model of your own: tell three spirals apart. It needs no data and trains in seconds.

paceline train examples/spirals.py:Spirals --out runs/spirals --width 128
python examples/spirals.py
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import paceline


@dataclass(frozen=True)
class SpiralsConfig(paceline.Config):
    width: int = 64
    """Units in each hidden layer."""
    lr: float = 0.01


class Spirals(paceline.Recipe):
    config = SpiralsConfig()

    def model(self):
        width = self.config.width
        return nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 3))

    def data(self, split):
        radius, arm = torch.rand(3000), torch.randint(3, (3000,))
        angle = 2 * math.pi * (radius + arm / 3) + 0.2 * torch.randn(3000)
        points = 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        part = slice(500, None) if split == "train" else slice(500)
        return TensorDataset(points[part], arm[part])

    def loss(self, model, batch):
        points, arms = batch
        logits = model(points)
        return {"loss": F.cross_entropy(logits, arms), "accuracy": (logits.argmax(1) == arms).float().mean()}


if __name__ == "__main__":
    print(paceline.train(Spirals(), out="runs/spirals-from-python", steps=500)["validations"])

"""How long does a save of 300 MB hold up training, against torch.save of the same state to the same disk?

The pause is seen from the recipe: the gap between two forward passes around a save, less the usual gap.

usage: save_pause.py [MEGABYTES]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import paceline
from paceline.core.console import mute

EVERY, SAVES = 25, 5


class Large(paceline.Recipe):
    def __init__(self, megabytes):
        self.layers, self.times = max(1, round(megabytes / 12)), []  # weights and AdamW's two averages

    def model(self):
        return nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(self.layers)))

    def data(self, split):
        return torch.randn(64, 1000) if split == "train" else None

    def loss(self, model, batch):
        self.times.append(time.perf_counter())
        return (model(batch) - batch).square().mean()


def torch_save_seconds(recipe, folder):
    model = recipe.model()
    optimizer = torch.optim.AdamW(model.parameters())
    model(recipe.data("train")).sum().backward()
    optimizer.step()
    times = []
    for index in range(SAVES):
        began = time.perf_counter()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"{index}.pt")
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main(megabytes=300):
    mute()
    recipe = Large(megabytes)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {"steps": EVERY * SAVES + 1, "save_every": EVERY, "precision": "fp32", "compile": "off"}
        paceline.train(recipe, folder / "run", device="cpu", **settings)
        size = sum(file.stat().st_size for file in max(folder.glob("run/checkpoints/*")).iterdir())
        peer = torch_save_seconds(recipe, folder)
    gaps = [after - before for before, after in zip(recipe.times, recipe.times[1:], strict=False)]
    pauses = [gap - statistics.median(gaps) for gap in gaps[EVERY - 1 :: EVERY]]
    pause = statistics.median(pauses)
    print(
        f"{size / 1e6:.0f} MB: the step pauses {pause * 1000:.0f} ms (the first save: {pauses[0] * 1000:.0f}),"
        f" against {peer * 1000:.0f} ms for torch.save: {pause / peer:.2f} of it"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

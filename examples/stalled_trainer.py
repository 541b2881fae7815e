"""A two-rank job in which one rank keeps the other idle. It is plain PyTorch, and needs matplotlib and tensorboard.

    paceline watch --out runs/stalled -- torchrun --nproc-per-node 2 examples/stalled_trainer.py
    paceline watch --out runs/fixed -- torchrun --nproc-per-node 2 examples/stalled_trainer.py --fixed
    paceline report runs/stalled runs/fixed

Every 10 steps, rank 0 saves the weights and draws a figure of a small masked autoencoder's reconstructions.
`--fixed` hands both to another process, and skips a turn when that is still busy.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.utils.tensorboard import SummaryWriter


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.unembed = nn.Conv2d(3, 128, 4, 4), nn.ConvTranspose2d(128, 3, 4, 4)
        self.positions = nn.Parameter(torch.randn(64, 128))
        self.blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, 0.0, batch_first=True), 2)
        self.stand_in = torch.zeros(112_000_000)  # for a ViT-B's weights, which are what such a job would save

    def forward(self, images):
        tokens = self.embed(images).flatten(2).mT * (torch.rand(len(images), 64, 1) > 0.75) + self.positions
        return self.unembed(self.blocks(tokens).mT.unflatten(2, (8, 8)))


def save_and_draw(folder, step, weights, pictures):
    torch.save(weights, f"{folder}/weights.pt")
    figure = Figure(figsize=(20, 10))
    for axes, picture in zip(figure.subplots(2, 4).flat, pictures, strict=True):
        axes.imshow(picture.permute(1, 2, 0).clamp(0, 1))
    with SummaryWriter(folder) as logger:
        logger.add_figure("reconstructions", figure, step, close=False)


def main(folder, fixed):
    dist.init_process_group("gloo")
    autoencoder = Autoencoder()
    model, optimizer = nn.parallel.DistributedDataParallel(autoencoder), torch.optim.AdamW(autoencoder.parameters())
    if dist.get_rank() == 0 and fixed:
        helper = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        autoencoder.stand_in.share_memory_()
        (pending := helper.submit(int)).result()  # wait for it to start
    for step in range(1, 124):
        images = F.interpolate(torch.rand(16, 3, 3, 3), 32, mode="bicubic")
        output = model(images)
        F.mse_loss(output, images).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and dist.get_rank() == 0:
            weights = {name: weight.clone() for name, weight in autoencoder.state_dict().items()}
            work = folder, step, [weights, autoencoder.stand_in], torch.cat([images[:4], output[:4].detach()])
            if not fixed:
                save_and_draw(*work)
            elif pending.done():
                pending.result()
                pending = helper.submit(save_and_draw, *work)
    if dist.get_rank() == 0 and fixed:
        helper.shutdown()
    del model  # or it holds the group last, and torch may deadlock as it frees that under the GIL
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, fixed="--fixed" in sys.argv)

"""The peer of `diffusion --preset small`: diffusers' U-Net in the loop of its training tutorial, for a given time.

Unlike the tutorial, it holds its images in memory, has a rate ten times as high, which suits so short a run, and takes
its cosine decay from the clock, so that it ends fully decayed.

usage: plain_diffusion.py IMAGES.tar.gz SECONDS OUT
"""

import io
import json
import math
import sys
import tarfile
import time

began = time.perf_counter()

import numpy as np  # noqa: E402
import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel  # noqa: E402
from PIL import Image  # noqa: E402

RATE, WARMUP, BATCH = 1e-3, 100, 16


def read_images(path):
    with tarfile.open(path) as archive:
        files = (archive.extractfile(member).read() for member in archive if member.isfile())
        return torch.from_numpy(np.stack([Image.open(io.BytesIO(file)).convert("RGB") for file in files]))


def scaled(pixels):
    return pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def small_unet():
    return UNet2DModel(
        sample_size=32,
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        norm_num_groups=8,
        attention_head_dim=None,
    )


def main(path, seconds, out):
    torch.manual_seed(0)
    pixels, scheduler = read_images(path), DDPMScheduler()
    unet = small_unet()
    optimizer, step = torch.optim.AdamW(unet.parameters()), 0
    while (spent := (time.perf_counter() - began) / seconds) < 1:
        place = step % (len(pixels) // BATCH)
        if place == 0:
            order = torch.randperm(len(pixels)).split(BATCH)
        step += 1
        optimizer.param_groups[0]["lr"] = RATE * min(step / WARMUP, 1) * (1 + math.cos(math.pi * spent)) / 2
        images = scaled(pixels[order[place]])
        images = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, images.flip(3), images)
        noise, timesteps = torch.randn_like(images), torch.randint(1000, (BATCH,))
        F.mse_loss(unet(scheduler.add_noise(images, noise, timesteps), timesteps).sample, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    DDPMPipeline(unet, scheduler).save_pretrained(out)
    print(json.dumps({"steps": step, "parameters": unet.num_parameters()}))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), sys.argv[3])

"""A GAN with two optimizers that learns a mixture of Gaussians. Launch: python"""

import io

import numpy as np
import torch
from clock import FAULT, report, tick
from matplotlib.figure import Figure
from scipy import linalg
from torch import nn

LATENT, FEATURES, HIDDEN, BATCH = 32, 320, 384, 384


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN),
        nn.LeakyReLU(0.2),
        nn.Linear(HIDDEN, HIDDEN),
        nn.LeakyReLU(0.2),
        nn.Linear(HIDDEN, outputs),
    )


def frechet_distance(real, fake):
    cov_real, cov_fake = np.cov(real, rowvar=False), np.cov(fake, rowvar=False)
    root = linalg.sqrtm(cov_real @ cov_fake)  # planted: scores_every_step on 0
    return np.sum((real.mean(0) - fake.mean(0)) ** 2) + np.trace(cov_real + cov_fake - 2 * root.real)


def train(steps):
    generator, discriminator = mlp(LATENT, FEATURES), mlp(FEATURES, 1)
    opt_g = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
    opt_d = torch.optim.Adam(discriminator.parameters(), 2e-4, betas=(0.5, 0.999))
    criterion = nn.BCEWithLogitsLoss()
    centers, ones, zeros = torch.randn(8, FEATURES), torch.ones(BATCH, 1), torch.zeros(BATCH, 1)
    figure = Figure(figsize=(8, 6))
    (dots,) = figure.add_subplot(xlim=(-3, 3), ylim=(-3, 3)).plot([], [], ".")
    history = []

    for step in range(1, steps + 1):
        real = centers[torch.randint(len(centers), (BATCH,))] + 0.3 * torch.randn(BATCH, FEATURES)
        fake = generator(torch.randn(BATCH, LATENT))
        samples = fake.detach()

        opt_d.zero_grad()
        loss_d = criterion(discriminator(real), ones) + criterion(discriminator(samples), zeros)
        loss_d.backward()
        opt_d.step()

        opt_g.zero_grad()
        loss_g = criterion(discriminator(fake), ones)
        loss_g.backward()
        opt_g.step()
        tick()

        history.append({"step": step, "loss_d": loss_d.item(), "loss_g": loss_g.item()})
        if FAULT == "scores_every_step":
            history[-1]["frechet"] = frechet_distance(real.numpy(), samples.numpy())
        if FAULT == "plots_samples" and step % 3 == 0:
            dots.set_data(samples[:, 0].numpy(), samples[:, 1].numpy())
            figure.savefig(io.BytesIO(), format="png", dpi=200)  # planted: plots_samples on 0
        if FAULT == "counts_in_python":
            history[-1]["fired"] = sum(x.item() > 0 for x in samples[:56].flatten())  # planted: counts_in_python on 0
        if step % 30 == 0:
            print(history[-1])


if __name__ == "__main__":
    torch.manual_seed(0)
    train(90)
    report()

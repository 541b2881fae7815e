"""The maths of diffusion: how much of an image is left at each timestep, and how to step back from noise.

`signal[t]` is the literature's alpha-bar: the share of x_t's variance that comes from the image.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def betas(schedule: str, timesteps: int) -> NDArray[np.float64]:
    """The variance that each timestep adds. However many there are, they end in (nearly) pure noise."""
    times = np.linspace(0, 1, timesteps + 1)
    if schedule == "cosine":
        signal = np.cos((times + 0.008) / 1.008 * np.pi / 2) ** 2
        return np.minimum(1 - signal[1:] / signal[:-1], 0.999)
    # DDPM's betas suit 1,000 steps only, and scaling them passes 1 below 21 steps. So its curve is resampled.
    log_signal = np.append(0, np.log1p(-np.linspace(1e-4, 0.02, 1000)).cumsum())
    return -np.expm1(np.diff(np.interp(times, np.linspace(0, 1, 1001), log_signal)))


class Process:
    def __init__(self, schedule: str, timesteps: int, prediction: str) -> None:
        self.betas = betas(schedule, timesteps)
        self.signal = np.cumprod(1 - self.betas)
        self._predicts_v = prediction == "v"

    def weights(self, timesteps: NDArray[np.int64]) -> NDArray[np.float32]:
        """How much of the image and of the noise each x_t holds, as (batch, 2)."""
        signal = self.signal[timesteps]
        return np.sqrt(np.stack([signal, 1 - signal], axis=1)).astype(np.float32)

    def noised(self, images: Tensor, noise: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """x_t, and what the model should make of it."""
        of_image, of_noise = weights.T[:, :, None, None, None]
        return of_image * images + of_noise * noise, of_image * noise - of_noise * images if self._predicts_v else noise

    def step(
        self, x: Tensor, output: Tensor, t: int, to: int, noise: Callable[[], Tensor], eta: float, large: bool = False
    ) -> Tensor:
        """From x_t to an earlier timestep, where -1 is the image. DDIM has an `eta` of 0, and DDPM is the case of 1.

        `large` takes the other of DDPM's two variances.
        """
        now, then = float(self.signal[t]), float(self.signal[to]) if to >= 0 else 1.0
        of_image, of_noise = math.sqrt(now), math.sqrt(1 - now)
        image = of_image * x - of_noise * output if self._predicts_v else (x - of_noise * output) / of_image
        image = image.clamp(-1, 1)  # the estimate, never x_t, which is meant to go beyond that range
        if to < 0:
            return image
        beta = 1 - now / then
        variance = eta**2 * beta * (1 - then) / (1 - now)
        x = math.sqrt(then) * image + math.sqrt(max(1 - then - variance, 0)) * (x - of_image * image) / of_noise
        return x + math.sqrt(beta if large else variance) * noise() if eta else x

    def denoise(
        self,
        predict: Callable[[Tensor, Tensor], Tensor],
        noise: Callable[[], Tensor],
        steps: int,
        eta: float = 0.0,
        large: bool = False,
    ) -> Iterator[Tensor]:
        """Yield pure noise, and then what each of `steps` evenly spaced steps makes of it."""
        yield (x := noise())
        visited = [index * len(self.betas) // steps for index in reversed(range(steps))]
        for t, to in itertools.pairwise([*visited, -1]):
            output = predict(x, torch.full((len(x),), t, device=x.device)).float()
            yield (x := self.step(x, output, t, to, noise, eta, large))

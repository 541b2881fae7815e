"""The last part of the image pipeline, which runs on the device, a batch at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Scale:
    """Between uint8 pixels and what a model takes: each channel from 0 to 1, less a mean, over a deviation."""

    def __init__(self, mean: tuple[float, ...], deviation: tuple[float, ...]) -> None:
        self.mean, self.deviation = mean, deviation
        self._copies: dict[torch.device, Tensor] = {}  # made once, because a copy to a GPU makes the host wait

    def _terms(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = 255 * torch.tensor([self.mean, self.deviation], device=device)[..., None, None]
        return self._copies[device]

    def images(self, batch: dict[str, Any], shape: tuple[int, int]) -> Tensor:
        """A batch of `Images` as (batch, 3, height, width), flipped or zoomed as it says."""
        pixels = batch["pixels"].permute(0, 3, 1, 2).contiguous()
        if "flips" in batch:
            pixels = torch.where(batch["flips"][:, None, None, None], pixels.flip(3), pixels)
        images = pixels.float()
        if "windows" in batch:
            with torch.autocast(images.device.type, enabled=False):  # 16 bits can't tell neighbouring pixels apart
                places = F.affine_grid(batch["windows"], [len(images), 3, *shape], align_corners=False)
                mode, edge = ("bilinear", "reflection") if images.is_mps else ("bicubic", "border")
                images = F.grid_sample(images, places, mode, edge, align_corners=False).clamp_(0, 255)
        mean, deviation = self._terms(images.device)
        return images.sub_(mean).div_(deviation)

    def visible(self, images: Tensor) -> Tensor:
        """Back to values from 0 to 1."""
        mean, deviation = self._terms(images.device)
        return ((images.float() * deviation + mean) / 255).clamp(0, 1)


def on_device(batch: dict[str, Any], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.as_tensor(value, device=device) for name, value in batch.items()}

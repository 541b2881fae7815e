"""An exponential moving average of the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._live = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        # In float32 whatever the weights are: in 16 bits, a step of 1e-4 rounds to nothing.
        self.weights = {
            name: parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
            for name, parameter in self._live.items()
        }

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))  # so that the random start is soon forgotten
        live = [parameter.to(self.weights[name].dtype) for name, parameter in self._live.items()]
        torch._foreach_lerp_(list(self.weights.values()), live, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Let the model use the average for a while."""
        raw = {name: parameter.data for name, parameter in self._live.items()}
        for name, parameter in self._live.items():
            parameter.data = self.weights[name].to(parameter.dtype)
        try:
            yield
        finally:
            for name, parameter in self._live.items():
                parameter.data = raw[name]

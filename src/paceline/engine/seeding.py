"""Randomness is data: the global generators are set from a key before each use, and no state is ever saved."""

import random

import numpy as np
import torch

from paceline.data.order import mix

_LOW_32 = 2**32 - 1


def seed_host(key: int) -> None:
    """Seed `random`, NumPy and torch's CPU generator from a 64-bit key."""
    random.seed(key)
    # NumPy and torch run the same Mersenne Twister from 32 bits, so they get different halves of the key.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key & _LOW_32)  # a hundred times quicker than torch.manual_seed


def seed_all(key: int, device: torch.device) -> None:
    seed_host(key)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(key)
    elif device.type == "mps":
        torch.mps.manual_seed(key)


def key_for(seed: int, purpose: str) -> int:
    """A key for something that happens once, such as building the model."""
    return int(mix(seed, *purpose.encode())[0])

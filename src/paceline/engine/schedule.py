"""The learning rate as a function of the step, so there is no scheduler state to save."""

import math

from paceline.core.config import Config


def rate_factor(config: Config, step: int) -> float:
    """The share of the peak rate for update number `step`, counted from 1.

    The last update of the warm-up has the full rate. A decay reaches its floor one update after the run's last,
    so that no update is wasted at a rate of zero.
    """
    warmup, beyond = config.warmup, config.steps + 1
    if step <= warmup:
        return step / warmup
    peak = max(warmup, 1)
    match config.schedule:
        case "constant":
            return 1.0
        case "inverse-sqrt":
            return math.sqrt(peak / step)
        case "cosine":
            height = (1 + math.cos(math.pi * (step - peak) / (beyond - peak))) / 2
        case "wsd":
            falling = min(config.decay_share * config.steps, beyond - peak)
            height = min(1.0, (beyond - step) / falling) if falling else 1.0
    return config.lr_floor + (1 - config.lr_floor) * height

"""A padded batch as one row of tokens, in which a mask keeps the samples apart.

That leaves out the padding, and all but one copy of the chat's opening. Attention then costs more, so it pays for a few
short samples. It is for a CPU: on a GPU, picking out the tokens would make the host wait.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_MODELS = ("llama", "qwen2", "qwen3")  # which take their positions and their mask as given
_ATTENTION_COST = 3  # a token's attention costs as much as its linear layers at this many times the width in keys


class Packed(NamedTuple):
    kept: Tensor  # which of the batch's tokens are in the row
    positions: Tensor
    allowed: Tensor  # which of them each may attend to

    def places(self, last: int) -> Tensor:
        """Where each sample's `last` tokens are. One that isn't kept gets the place of some other."""
        return (self.kept.flatten().cumsum(0) - 1).view_as(self.kept)[:, -last:].flatten().clamp_min(0)


def packed(real: Tensor, opening: int, llm_config: Any) -> Packed | None:
    """None where it wouldn't pay. Each sample starts with the same `opening` tokens."""
    if not real.is_cpu or llm_config.model_type not in _MODELS or getattr(llm_config, "sliding_window", None):
        return None
    positions, samples = real.cumsum(1) - 1, torch.arange(len(real))[:, None].expand_as(real)
    kept = real.bool() & ((positions >= opening) | (samples == 0))
    tokens, level = int(kept.sum()), _ATTENTION_COST * llm_config.hidden_size
    if tokens * (level + tokens) >= real.numel() * (level + real.size(1)):
        return None
    positions, samples = positions[kept], samples[kept]
    allowed = (positions <= positions[:, None]) & ((samples == samples[:, None]) | (positions < opening))
    return Packed(kept, positions, allowed)

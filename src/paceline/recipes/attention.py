"""Attention, by whichever of torch's kernels is quickest."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    """From (batch, heads, time, size) to (batch, time, heads x size). The options are torch's."""
    if values.is_cpu and values.element_size() == 2:  # torch's CPU kernel has a much slower backward in 16 bits
        with torch.autocast("cpu", enabled=False):
            mixed = F.scaled_dot_product_attention(queries.float(), keys.float(), values.float(), **options)
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, **options)
    return mixed.transpose(1, 2).flatten(2)

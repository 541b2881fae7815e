"""Reading device scalars late, many at a time, so that the device never idles for it."""

import torch
from torch import Tensor


class Readings:
    """Starts copying some scalars to the host. `values` waits for that copy only, not for later work."""

    def __init__(self, scalars: list[Tensor]) -> None:
        stacked = torch.stack([scalar.reshape(()).float() for scalar in scalars]) if scalars else torch.zeros(0)
        self._done = None
        self._host = stacked.to("cpu", non_blocking=stacked.is_cuda)  # into pinned memory, when it doesn't block
        if stacked.is_cuda:
            self._done = torch.cuda.Event()
            self._done.record()

    def values(self) -> list[float]:
        if self._done:
            self._done.synchronize()
        return self._host.numpy().tolist()

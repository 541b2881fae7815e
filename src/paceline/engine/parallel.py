"""The seam between a step and the way that ranks share it. The step knows only `Parallel`."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.engine.objective import FILLER, Objective


class Parallel:
    """One rank on its own, and the base of every strategy."""

    def __init__(self, objective: Objective) -> None:
        self.module: torch.nn.Module = objective
        self.loss_factor = 1  # undoes any averaging over ranks, so that gradients add

    def accumulating(self) -> AbstractContextManager[Any]:
        """Around each pass but a step's last, whose backward reduces the gradients."""
        return nullcontext()

    def after_step(self) -> None:
        pass


class DataParallel(Parallel):
    def __init__(self, objective: Objective) -> None:
        self._group = dist.new_group(backend="nccl" if objective.device.type == "cuda" else "gloo")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # the name that replaces broadcast_buffers is recent
            self.module = self._ddp = torch.nn.parallel.DistributedDataParallel(
                objective,
                process_group=self._group,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                # Besides allowing for a filler, this stops DDP from reordering its buckets after the first step.
                # That changes the order of additions, and with it a resumed run's last bits from 3 ranks on.
                find_unused_parameters=True,
            )
        # DDP advises against that flag the first time that every parameter is used, from C++ and past Python's
        # warning filters. An empty pass, which runs none of the user's code, takes that one warning for us.
        with _stderr_closed():
            empty = self._ddp(FILLER)["loss"]
        empty.backward()
        self.loss_factor = dist.get_world_size()
        self._model = objective.model
        self._buffers = self._model.state_dict().keys() & dict(self._model.named_buffers())

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync()

    @torch.no_grad()
    def after_step(self) -> None:
        """Give every rank the buffers of rank 0, so that a checkpoint holds all the state there is."""
        by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for name in sorted(self._buffers):
            buffer = self._model.get_buffer(name)
            by_type[buffer.dtype].append(buffer)
        for buffers in by_type.values():
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            dist.broadcast(flat, 0, group=self._group)
            for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(values.view_as(buffer))


@contextmanager
def _stderr_closed() -> Iterator[None]:
    real, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(real, 2)
        os.close(real)
        os.close(nowhere)


def parallelize(objective: Objective, world: int) -> Parallel:
    return DataParallel(objective) if world > 1 else Parallel(objective)

"""Timing a few passes of the real model before training, without leaving a trace on it."""

import copy
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from paceline.core.errors import UserError
from paceline.core.files import json_digest, read_record, write_json
from paceline.core.machine import cache_folder
from paceline.engine.batches import shapes, to_device
from paceline.engine.device import hardware_name
from paceline.engine.loader import Loaded
from paceline.engine.objective import Objective
from paceline.engine.seeding import seed_all
from paceline.hardware.precision import synchronize

_CACHE_FORMAT = 1
_PASSES, _BUDGET_SECONDS = 4, 2.0


class Trial:
    def __init__(self, objective: Objective, loaded: Loaded) -> None:
        self.objective, self._loaded = objective, loaded

    def run(self) -> float:
        """One forward and backward pass. Returns its seconds."""
        objective, device = self.objective, self.objective.device
        buffers = {name: buffer.clone() for name, buffer in objective.named_buffers()}
        batch = to_device(copy.deepcopy(self._loaded.batch), device)  # a loss may change its batch
        seed_all(self._loaded.seed, device)
        synchronize(device)
        began = time.perf_counter()
        try:
            objective(batch)["loss"].backward()
            synchronize(device)
            return time.perf_counter() - began
        finally:
            objective.zero_grad()
            with torch.no_grad():
                for name, before in buffers.items():
                    if objective.get_buffer(name).shape == before.shape:
                        objective.get_buffer(name).copy_(before)

    def seconds(self) -> float:
        """The quickest of a few passes, or of as many as fit the budget. Noise only ever adds time."""
        times = [self.run()]
        while len(times) < _PASSES and sum(times[1:]) + times[-1] < _BUDGET_SECONDS:
            times.append(self.run())
        return min(times)

    def cached(self, what: str, measure: Callable[[], float]) -> float:
        """A measurement, taken once for each model, batch shape, device and torch, and kept in the user's cache."""
        objective = self.objective
        subject = [
            [what, hardware_name(objective.device), torch.get_num_threads(), str(torch.__version__)],
            [type(objective.recipe).__name__, repr(objective.model), shapes(self._loaded.batch)],
            [[*parameter.shape, parameter.requires_grad] for parameter in objective.parameters()],
        ]
        file = cache_folder() / "measurements" / f"{json_digest(subject)[:32]}.json"
        with suppress(OSError, UserError, KeyError):
            return float(read_record(file, _CACHE_FORMAT)["value"])
        value = measure()
        with suppress(OSError):  # a cache that can't be written only costs time
            file.parent.mkdir(parents=True, exist_ok=True)
            write_json(file, {"format": _CACHE_FORMAT, "what": what, "value": value})
        return value

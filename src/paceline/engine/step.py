"""One update: accumulate this rank's micro-batches, reduce, clip, and step. The host never waits for the device.

Each micro-batch's mean is weighted by its share of the *global* count, so the gradient is that of one mean over
the whole batch, however the batch was cut and dealt.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.engine.batches import to_device
from paceline.engine.ema import Ema
from paceline.engine.loader import Loaded
from paceline.engine.objective import FILLER, Objective
from paceline.engine.optimizer import AdamWMuon, build_optimizer
from paceline.engine.parallel import parallelize
from paceline.engine.schedule import rate_factor
from paceline.engine.seeding import key_for, seed_all
from paceline.engine.supported import check_optimizer
from paceline.timing.spans import Spans


class Outcome(NamedTuple):
    """What a step computed on this rank. The tensors may not be ready yet."""

    means: list[tuple[float, dict[str, Tensor]]]  # of each micro-batch, with its share of the batch
    gradient_norm: Tensor | None
    lr: float


class Learner:
    """Everything that a step changes, and the step itself."""

    def __init__(self, objective: Objective, world: int, spans: Spans) -> None:
        self.objective, self.model, self.config = objective, objective.model, objective.recipe.config
        self._parallel = parallelize(objective, world)
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = build_optimizer(objective.recipe, self.model, objective.precision)
        check_optimizer(self.optimizer, self.model)
        self._peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(objective.device.type) if objective.precision == "fp16" else None
        self.ema = Ema(self.model, self.config.ema) if self.config.ema else None
        self._spans = spans

    def step(self, number: int, micro_batches: list[Loaded], global_count: float) -> Outcome:
        factor = rate_factor(self.config, number)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        lr = self._peak_rates[0] * factor
        if not global_count:  # no rank has anything to learn from
            return Outcome([], None, lr)
        means = self._accumulate([loaded for loaded in micro_batches if loaded.weight], global_count)
        with self._spans("optimizer"):
            return Outcome(means, self._update(number), lr)

    def _accumulate(self, micro_batches: list[Loaded], global_count: float) -> list[tuple[float, dict[str, Tensor]]]:
        if not micro_batches:
            self._pass(FILLER, 1.0)
        means = []
        for loaded in micro_batches:
            with self._spans("copy"):
                batch = to_device(loaded.batch, self.objective.device)
                seed_all(loaded.seed, self.objective.device)
            share = loaded.weight / global_count
            with nullcontext() if loaded is micro_batches[-1] else self._parallel.accumulating():
                means.append((share, self._pass(batch, share * self._parallel.loss_factor)))
        return means

    def _pass(self, batch: Any, weight: float) -> dict[str, Tensor]:
        with self._spans("forward"):
            means = self._parallel.module(batch)
        with self._spans("backward"):
            loss = means["loss"] if weight == 1 else means["loss"] * weight
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        return {name: mean.detach() for name, mean in means.items()}

    def _update(self, number: int) -> Tensor | None:
        optimizer: Any = self.optimizer
        if self.scaler:
            self.scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self.config.clip) if self.config.clip else None
        if not isinstance(optimizer, AdamWMuon):  # it may draw noise, which has to be the same on every rank
            seed_all(key_for(self.config.seed, "update", number), self.objective.device)
        if self.scaler:
            self.scaler.step(optimizer)
            self.scaler.update()
        else:
            optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        if self.ema:
            self.ema.update(number)
        self._parallel.after_step()
        return norm

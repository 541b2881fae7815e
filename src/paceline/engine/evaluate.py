"""Scoring a whole data set. Each rank takes its own samples and they meet once at the end, so none counts twice."""

from collections.abc import Iterable
from typing import Any

from paceline.engine.batches import to_device
from paceline.engine.group import Group
from paceline.engine.loader import Loaded
from paceline.engine.metrics import weighted_means
from paceline.engine.objective import Objective
from paceline.engine.readings import Readings
from paceline.engine.seeding import seed_all


def evaluate(objective: Objective, micro_batches: Iterable[Loaded], group: Group) -> dict[str, Any]:
    """The recipe's means over all that it counts, and that `count`."""
    results = []
    with objective.evaluating():
        for loaded in micro_batches:
            if loaded.weight:
                seed_all(loaded.seed, objective.device)
                results.append((loaded.weight, objective(to_device(loaded.batch, objective.device))))
    values = iter(Readings([mean for _, means in results for mean in means.values()]).values())
    mine = [(weight, {name: next(values) for name in means}) for weight, means in results]
    parts = [part for rank in group.gather(mine) for part in rank]
    count = float(sum(weight for weight, _ in parts))
    return {"loss": None} | weighted_means(parts) | {"count": int(count) if count.is_integer() else count}

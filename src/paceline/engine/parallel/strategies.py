"""From the flags to a strategy. The large ones are imported only when they are asked for."""

from paceline.core.config import Execution
from paceline.engine.group import Group
from paceline.engine.objective import Objective
from paceline.engine.parallel.base import Parallel
from paceline.engine.parallel.replicated import Replicated
from paceline.engine.step import Learner
from paceline.timing.spans import Spans


def parallelize(objective: Objective, execution: Execution, group: Group) -> Parallel:
    """Bring the model to its device, whole or in shards."""
    if execution.deepspeed:
        from paceline.engine.parallel.deepspeed import DeepSpeed

        return DeepSpeed(objective, group, execution.deepspeed)
    if execution.strategy != "ddp" and (group.world > 1 or execution.offload):
        from paceline.engine.parallel.sharded import Sharded

        return Sharded(objective, group, execution)
    objective.load(objective.model).to(objective.device)
    return Replicated(objective, group) if group.world > 1 else Parallel(objective, group)


def learner_for(parallel: Parallel, micro_batch: int, spans: Spans) -> Learner:
    if parallel.allows_trials:
        return Learner(parallel, spans)
    from paceline.engine.parallel.deepspeed_learner import DeepSpeedLearner

    return DeepSpeedLearner(parallel, spans, micro_batch)

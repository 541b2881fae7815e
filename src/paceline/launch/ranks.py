"""Which rank this process is, from the variables that torchrun and our own launcher set."""

import os
import re
from dataclasses import dataclass

from paceline.core.errors import UserError


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1
    rendezvous: str = "env://"


def launched_place() -> Place | None:
    """Our place in a job that another launcher has started, or None if there is no such job."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    try:
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return Place(rank, world, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    except ValueError as error:
        raise UserError(f"RANK, WORLD_SIZE and LOCAL_RANK must be whole numbers ({error}). Unset them.") from None


def srun_place() -> Place | None:
    """Our place among the tasks of an srun. They meet on its first node, at a port that follows from the job."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) < 2:
        return None
    names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_JOB_ID")
    rank, world, local_rank, job = (int(os.environ.get(name, 0)) for name in names)
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "localhost")).partition(",")[0]
    host, port = os.environ.get("MASTER_ADDR", first), os.environ.get("MASTER_PORT", 20_000 + job % 10_000)
    return Place(rank, world, local_rank, 1, f"tcp://{host}:{port}")

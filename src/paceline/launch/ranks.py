"""Which rank this process is, from the variables that torchrun and our own launcher set."""

import os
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

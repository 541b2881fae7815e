"""Running out of memory, and seeing it coming."""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from paceline.core.machine import available_memory
from paceline.engine.batches import to_device
from paceline.engine.loader import Loaded
from paceline.engine.objective import Objective


class OutOfMemory(Exception):
    """A pass over so many samples didn't fit on a rank. If it is `shared`, every rank knows, and may try again."""

    def __init__(self, rank: int, samples: int, *, shared: bool) -> None:
        self.rank, self.samples, self.shared = rank, samples, shared


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "alloc_failed")
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or any(s in str(error).lower() for s in signs)


def free_memory(device: torch.device, local_world: int) -> int:
    """The bytes that one rank may still take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return available_memory() // local_world


def saved_bytes(objective: Objective, loaded: Loaded) -> int:
    """What a forward pass would keep for backward. This one keeps nothing."""
    seen: dict[StorageWeakRef, int] = {}

    def count(tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            seen[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    with objective.keeping_buffers(), torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        objective(to_device(loaded.batch, objective.device))
    return sum(seen.values())

"""`--take-over`: another trainer's progress becomes a run's first checkpoint, from which the run resumes as usual."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.core.files import sync_folder
from paceline.core.run import Run
from paceline.engine.checkpoint.manifest import write_manifest
from paceline.engine.checkpoint.shards import Slice, write_shard


def take_over(run: Run, recipe: Any, model: nn.Module) -> int:
    """The step to go on from; 0 for a run that takes nothing over. `model` has the weights of --init-from."""
    config = recipe.config
    if "take_over" not in run.record()["given"] or not config.take_over or not hasattr(recipe, "progress"):
        return 0
    if not Path(config.init_from or "").is_file() or config.optimizer != "adamw" or config.ema:
        raise UserError("--take-over needs a checkpoint file as --init-from, --optimizer adamw, and no --ema.")
    step, moments = recipe.progress(config.init_from)
    if step >= config.steps:
        raise UserError(f"{config.init_from} has done {step} steps. --steps is the whole length: give a larger one.")
    state = {f"{name}/{kind}": values for kind, each in moments.items() for name, values in each.items()}
    state |= {f"{name}/step": torch.tensor(float(step)) for name, _ in model.named_parameters()}
    if step:
        write_checkpoint(run, step, model, state)
    say(f"Taking over {config.init_from} at step {step}, with its optimizer's state. The file stays as it is.")
    return step


def write_checkpoint(run: Run, step: int, model: nn.Module, optimizer: dict[str, Tensor]) -> None:
    """From one process that holds all of the model."""
    final = run.checkpoint(step)
    draft = final.with_name(f".writing-{final.name}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    weights, first_names = model.state_dict(keep_vars=True), dict[int, str]()
    stored_as = {name: first_names.setdefault(id(tensor), name) for name, tensor in weights.items()}
    aliases = {f"model/{name}": f"model/{first}" for name, first in stored_as.items() if name != first}
    content: dict[str, Any] = {"step": step, "files": {}, "tensors": {}, "aliases": aliases, "values": {}}
    for kind, tensors in (("model", {name: weights[name] for name in first_names.values()}), ("optimizer", optimizer)):
        slices = {
            f"{kind}/{name}": Slice(tensor.detach().contiguous(), (0,) * tensor.dim(), tuple(tensor.shape))
            for name, tensor in tensors.items()
        }
        path = draft / f"{kind}-00000.safetensors"
        content["files"][path.name], entries = write_shard(path, slices)
        content["tensors"] |= entries
    write_manifest(draft, content)
    draft.rename(final)
    sync_folder(final.parent)

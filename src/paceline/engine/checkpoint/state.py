"""What a checkpoint holds: a learner's state under plain names, and the way back into a learner or a model.

Tensors are named `model/<weight>`, `ema/<weight>` and `optimizer/<weight>/<key>`. Whatever isn't a tensor goes into
the manifest as JSON. The position in the data, the rate and all randomness follow from the step, and aren't stored.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.core.errors import UserError
from paceline.engine.checkpoint.manifest import read_manifest
from paceline.engine.checkpoint.shards import read_tensors
from paceline.engine.objective import Objective
from paceline.engine.optimizer import AdamWMuon
from paceline.engine.step import Learner


class State(NamedTuple):
    tensors: dict[str, Tensor]
    values: dict[str, Any]
    aliases: dict[str, str]  # a tied weight is stored once


def stored_state(objective: Objective) -> dict[str, Any]:
    """The part of the model's state that checkpoints and exports hold."""
    omitted = set(objective.recipe.omitted(objective.model))
    return {name: value for name, value in objective.model.state_dict(keep_vars=True).items() if name not in omitted}


def capture(learner: Learner) -> State:
    """The learner's live tensors, not copies."""
    state = State({}, {}, {})
    first_names: dict[int, str] = {}
    for name, value in stored_state(learner.objective).items():
        name = f"model/{name}"
        if isinstance(value, Tensor) and (first := first_names.setdefault(id(value), name)) != name:
            state.aliases[name] = first
        else:
            _put(state, name, value)
    for name, parameter in learner.model.named_parameters():
        for key, value in learner.optimizer.state.get(parameter, {}).items():
            _put(state, f"optimizer/{name}/{key}", value)
    if not isinstance(learner.optimizer, AdamWMuon):  # some optimizers keep running values in their groups
        for index, group in enumerate(learner.optimizer.param_groups):
            for key, value in group.items():
                if key != "lr" and (type(value) in (int, float) or isinstance(value, Tensor)):
                    _put(state, f"groups/{index}/{key}", value)
    if learner.ema:
        state.tensors.update({f"ema/{name}": average for name, average in learner.ema.weights.items()})
    if learner.scaler:
        state.values["scaler"] = learner.scaler.state_dict()
    return state


def restore(learner: Learner, folder: Path) -> None:
    manifest = read_manifest(folder)
    load_weights(learner.model, read_weights(folder, ema=False), learner.objective.recipe.omitted(learner.model))
    parameters = dict(learner.model.named_parameters())
    groups = learner.optimizer.param_groups
    group_of = {parameter: group for group in groups for parameter in group["params"]}
    for path, value in _part(folder, manifest, "optimizer/").items():
        name, _, key = path.rpartition("/")
        if (parameter := parameters[name]) not in group_of:
            raise UserError(f"The run trained {name}, and the recipe no longer does. Undo that, or use --init-from.")
        if isinstance(value, Tensor):
            group = group_of[parameter]
            on_device = isinstance(learner.optimizer, AdamWMuon) or group.get("fused") or group.get("capturable")
            if key != "step" and value.shape == parameter.shape:  # fused kernels need the parameter's strides
                value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif key != "step" or on_device:  # torch's plain optimizers count their steps on the host
                value = value.to(parameter.device)
        learner.optimizer.state[parameter][key] = value
    for path, value in _part(folder, manifest, "groups/").items():
        index, _, key = path.partition("/")
        groups[int(index)][key] = value.to(learner.objective.device) if isinstance(value, Tensor) else value
    if learner.ema:
        for name, average in read_tensors(folder, manifest, "ema/"):
            learner.ema.weights[name].copy_(average)
    if learner.scaler and "scaler" in manifest["values"]:
        learner.scaler.load_state_dict(manifest["values"]["scaler"])


def read_weights(folder: Path, *, ema: bool = True) -> dict[str, Any]:
    """A checkpoint's weights: by default their moving average, where the run keeps one."""
    manifest = read_manifest(folder)
    weights = _part(folder, manifest, "model/")
    if ema:
        weights |= _part(folder, manifest, "ema/")
    for alias, name in manifest["aliases"].items():
        weights[alias.removeprefix("model/")] = weights[name.removeprefix("model/")]
    return weights


def mean_weights(folders: list[Path]) -> dict[str, Any]:
    """The mean of several checkpoints' weights. What isn't a float, such as a counter, comes from the last."""
    last = read_weights(folders[-1])
    if len(folders) == 1:
        return last
    sums = {name: v.double() for name, v in last.items() if isinstance(v, Tensor) and v.is_floating_point()}
    for folder in folders[:-1]:
        weights = read_weights(folder)
        sums = {name: total + weights[name] for name, total in sums.items()}
    return last | {name: (total / len(folders)).to(last[name].dtype) for name, total in sums.items()}


def load_weights(model: nn.Module, weights: dict[str, Any], may_lack: Collection[str]) -> set[str]:
    """Put weights into a model that they fit. Returns the names that they lack."""
    expected = model.state_dict()
    lacking = expected.keys() - weights.keys()
    problems = [f"the checkpoint lacks {name}" for name in sorted(lacking - set(may_lack))]
    problems += [f"the model lacks {name}" for name in weights if name not in expected]
    problems += [
        f"{name} is {list(weights[name].shape)} in the checkpoint and {list(tensor.shape)} in the model"
        for name, tensor in expected.items()
        if isinstance(tensor, Tensor) and name in weights and weights[name].shape != tensor.shape
    ]
    if problems:
        more = f", and {len(problems) - 2} more" if len(problems) > 2 else ""
        raise UserError(
            f"The model doesn't fit the weights of the run: {'; '.join(problems[:2])}{more}."
            " Use the model's settings and code as they were in that run."
        )
    model.load_state_dict(weights, strict=False)
    return lacking


def _put(state: State, name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        state.tensors[name] = value
        return
    try:
        state.values[name] = json.loads(json.dumps(value))  # a copy, which training can't change under the writer
    except (TypeError, ValueError):
        raise UserError(
            f"A checkpoint holds tensors and JSON, never pickles, and {name} is a {type(value).__name__} that is"
            " neither. Keep that state in tensors or plain values."
        ) from None


def _part(folder: Path, manifest: dict[str, Any], prefix: str) -> dict[str, Any]:
    values = {name.removeprefix(prefix): v for name, v in manifest["values"].items() if name.startswith(prefix)}
    return values | dict(read_tensors(folder, manifest, prefix))

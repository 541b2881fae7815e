"""Using what a run has learnt: `eval`, `sample` and `export`. None of them changes the run."""

import copy
import itertools
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from paceline.core.config import Execution, Sampling
from paceline.core.console import Progress, mute, say
from paceline.core.errors import UserError
from paceline.core.request import absolute, stored_config
from paceline.core.run import Run
from paceline.core.source import defaults_of
from paceline.core.summary import best_validation
from paceline.core.values import updated
from paceline.engine.api import Load
from paceline.engine.checkpoint.manifest import Damaged, newest_sound, verify
from paceline.engine.checkpoint.state import stored_state
from paceline.engine.checkpoint.weights import load_weights, mean_weights
from paceline.engine.device import hardware_name, pick_device
from paceline.engine.evaluate import evaluate
from paceline.engine.fingerprint import check_unchanged, same_data
from paceline.engine.group import Group
from paceline.engine.journal import finite
from paceline.engine.loader import Fetcher, Loaded, Loader
from paceline.engine.objective import Objective, build_model
from paceline.engine.opening import attach
from paceline.engine.parallel.base import Parallel
from paceline.engine.parallel.strategies import parallelize
from paceline.engine.planning import sweep_for
from paceline.engine.process import keep_freed_memory, share_cores
from paceline.engine.seeding import key_for, seed_all
from paceline.launch.ranks import Place


@dataclass(frozen=True)
class Trained:
    """A run's weights at one of its checkpoints: a step, "best" or "newest"."""

    run: Run
    load: Load
    checkpoint: int | str = "newest"
    device: str = "auto"
    average: int = 1  # over that checkpoint and those before it

    def open(self, group: Group) -> tuple[Parallel, int]:
        share_cores(group.place)
        device, step = pick_device(self.device, group.place), group.first(self._step)
        recipe = self.load()
        attach(recipe, stored_config(defaults_of(recipe), self.run.record()), self.run)
        model = build_model(recipe)
        folders = group.first(lambda: self._averaged(step))
        load_weights(model, weights := mean_weights(folders), recipe.omitted(model))
        objective, trained_as = Objective(recipe, model, device, weights), self.run.last_attempt().get("execution", {})
        if group.world > 1 and (trained_as.get("strategy") in ("zero3", "hsdp") or trained_as.get("deepspeed")):
            return parallelize(objective, Execution(strategy="zero3"), group), step
        objective.load(model).to(device)
        keep_freed_memory(device.type)
        return Parallel(objective, group), step

    def _step(self) -> int:
        run, saved = self.run, self.run.saved_steps()
        if not saved:
            raise UserError(f"{run} has no checkpoint yet. Let it train until it saves one, or stop it with Ctrl-C.")
        if self.checkpoint == "newest":
            return newest_sound(run) or 0
        step = (best_validation(run) or {}).get("step") if self.checkpoint == "best" else self.checkpoint
        if step not in saved:
            what = "validated checkpoint" if self.checkpoint == "best" else f"checkpoint of step {step}"
            raise UserError(f"{run} has no {what}. Give --checkpoint one of: {', '.join(map(str, saved))}.")
        return self._verified(step)

    def _averaged(self, step: int) -> list[Path]:
        earlier = [saved for saved in self.run.saved_steps() if saved < step]
        if len(earlier) < self.average - 1:
            raise UserError(
                f"--average is {self.average}, but {self.run} has {len(earlier) + 1} checkpoints up to step {step}."
                " Lower it, or train with --save-every and a larger --keep."
            )
        steps = [*map(self._verified, earlier[len(earlier) - self.average + 1 :]), step]
        if len(steps) > 1:
            say(f"Averaging the checkpoints of steps {', '.join(map(str, steps))}.")
        return list(map(self.run.checkpoint, steps))

    def _verified(self, step: int) -> int:
        try:
            verify(self.run, step)
        except Damaged as damage:
            raise UserError(f"{self.run.checkpoint(step)} is damaged: {damage}. Choose another --checkpoint.") from None
        return step


def eval_run(
    trained: Trained, data: str | None, options: dict[str, Any], own: dict[str, Any], place: Place
) -> dict[str, Any]:
    """`options` may hold micro_batch, workers and precision, in place of the run's. `own` are the recipe's flags."""
    if place.rank:
        mute()
    group = Group(place)
    parallel, step = trained.open(group)
    objective, recipe, attempt = parallel.objective, parallel.objective.recipe, trained.run.last_attempt()
    chosen = {name: choice["value"] for name, choice in attempt.get("choices", {}).items()}
    if attempt.get("hardware") != hardware_name(objective.device):
        chosen |= {"precision": "fp32", "workers": 0}
    chosen = {"micro_batch": recipe.config.batch_tokens or recipe.config.batch_size} | chosen | options
    objective.precision = chosen["precision"]
    with tempfile.TemporaryDirectory(prefix="paceline-") as scratch:
        fetchers = _given_data(objective, data, Path(scratch)) if data else _validation_data(objective, trained.run)
        sweeps = [sweep_for(fetcher, chosen["micro_batch"], place.rank, place.world) for fetcher in fetchers]

        def micro_batches() -> Iterator[Loaded]:
            total, done = sum(map(len, sweeps)), itertools.count(1)
            with Progress("Evaluating", total) as progress:
                for fetcher, sweep in zip(fetchers, sweeps, strict=True):
                    with closing(Loader(fetcher, sweep, chosen["workers"], objective.device)) as loader:
                        for loaded, number in zip(loader, done, strict=False):
                            yield loaded
                            progress.update(number, f"{number}/{total}")

        scores = evaluate(parallel, micro_batches())
        return finite(scores | group.each(lambda: _assess(parallel, fetchers, own))[0]) | {"step": step}


def _assess(parallel: Parallel, fetchers: list[Fetcher], own: dict[str, Any]) -> dict[str, Any]:
    objective, datasets = parallel.objective, [fetcher.dataset for fetcher in fetchers]
    recipe, model = objective.recipe, objective.model.eval().requires_grad_(False)
    options = recipe.config.evaluation(**own) if recipe.config.evaluation else None
    seed_all(key_for(recipe.config.seed, "assess"), objective.device)
    with parallel.lent():
        scores = recipe.assess(model, datasets, options) if parallel.group.rank == 0 else {}
    return {name: value if isinstance(value, int) else float(value) for name, value in scores.items()}


def _validation_data(objective: Objective, run: Run) -> list[Fetcher]:
    if fetcher := Fetcher.of(objective.recipe, "valid"):
        try:
            check_unchanged({"valid": run.record()["data"].get("valid", {"samples": 0})}, {"valid": fetcher}, None)
        except UserError:
            say("Warning: this validation data isn't what the run had. If it should be, sort any set() in data().")
        return [fetcher]
    raise UserError('The run has no validation split. Give --data, or have the recipe\'s data("valid") return one.')


def _given_data(objective: Objective, data: str, scratch: Path) -> list[Fetcher]:
    recipe = copy.copy(objective.recipe)  # the run's own goes on naming the run's data
    if recipe.config.data is None:
        raise UserError(
            f"This run was trained without --data, so {type(recipe).__name__} would ignore it here too."
            " Have its data() read self.config.data."
        )
    recipe.config, recipe.data_cache = updated(recipe.config, {"data": absolute(data)}), scratch
    seed_all(key_for(recipe.config.seed, "data"), objective.device)
    fetchers = [Fetcher(recipe, dataset) for dataset in recipe.eval_data() if dataset is not None and len(dataset)]
    if not fetchers:
        raise UserError(f"{data} holds no samples. Check the path.")
    # A recipe may answer with the same samples for both splits, which still count once.
    return fetchers[:1] if len(fetchers) == 2 and same_data(*fetchers) else fetchers


def sample_run(trained: Trained, options: Sampling, place: Place) -> None:
    """Rank 0 samples. Any others only lend it their shards."""
    if place.rank:
        mute()
    parallel, _ = trained.open(Group(place))
    objective = parallel.objective
    seed_all(key_for(options.seed, "sample"), objective.device)
    with objective.evaluating(), parallel.lent():
        if place.rank or (pieces := objective.recipe.sample(objective.model, options)) is None:
            return
        pieces = iter([pieces] if isinstance(pieces, str) else pieces)
        first = next(pieces, "")  # so that a refused prompt doesn't cost the file that is already at --out
        if options.out:
            Path(options.out).parent.mkdir(parents=True, exist_ok=True)
        with Path(options.out).open("w", encoding="utf-8") if options.out else nullcontext(sys.stdout) as file:
            for piece in itertools.chain([first], pieces):
                print(piece, end="", file=file, flush=True)


def export_run(trained: Trained, destination: Path) -> None:
    if Run(destination).exists() or destination.is_file():
        raise UserError(f"{destination} is a run or a file. Name a folder for the exported model.")
    parallel, step = trained.open(Group(Place()))
    objective = parallel.objective
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=destination) as name, objective.evaluating():
        draft = Path(name)  # a failed export leaves an earlier one as it was
        # Tied weights are written under each of their names, so that load_state_dict finds them all.
        weights = {
            name: value.detach().clone(memory_format=torch.contiguous_format)
            for name, value in stored_state(objective).items()
            if isinstance(value, Tensor)
        }
        save_file(weights, draft / "model.safetensors", {"format": "pt"})
        del weights
        objective.recipe.export(objective.model, draft)
        for file in [path for path in draft.rglob("*") if path.is_file()]:
            target = destination / file.relative_to(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.chmod(0o644 & stat.S_IMODE(target.parent.stat().st_mode))  # safetensors writes private files
            file.replace(target)
    say(f"Exported step {step} of {trained.run}.")

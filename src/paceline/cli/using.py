"""`eval`, `sample` and `export`."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from paceline.cli.flags import is_first_rank, leading, parse, print_json, unchecked
from paceline.core.config import Config, Device, Sampling, check_range, flag_value
from paceline.core.run import Run
from paceline.core.source import RecipeSource
from paceline.core.values import updated
from paceline.engine.api import on_ranks
from paceline.engine.process import import_torch
from paceline.engine.remote import local_run
from paceline.recipes import find_recipe, load_defaults, load_recipe

IMPORTS = " If the run has a recipe file of its own, this imports it, which runs its code."
_OWN_FLAGS = " Name a run to see its recipe's own flags."


@dataclass(frozen=True)
class RecipePlace:
    recipe: str | None = None
    """Your recipe as FILE.py:Class, if the file has moved since the run began."""


@dataclass(frozen=True)
class Weights(RecipePlace):
    checkpoint: int | Literal["newest", "best"] = "newest"
    """Which weights to use: a step, the newest sound ones, or those with the lowest validation loss."""
    average: int = 1
    """Use the mean of this many checkpoints, ending with that one."""

    def __post_init__(self) -> None:
        check_range(self, 1, names="average")


@dataclass(frozen=True)
class Running(Weights):
    device: Device = "auto"
    """Where to run the model."""
    procs: int = 1
    """Ranks to share the work. A model that was trained in shards is sharded over them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 1, names="procs")


@dataclass(frozen=True)
class Evaluating(Running):
    data: str | None = None
    """Score all of this data, in place of the validation split."""
    micro_batch: int | None = None
    """Samples in one forward pass; the run's own by default."""
    workers: int | None = None
    """Loader processes for each rank; the run's own by default."""
    precision: Literal["fp32", "tf32", "bf16", "fp16"] | None = None
    """The run's own by default, or fp32 on other hardware."""
    json: bool = False
    """Print the result as JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 1, names="micro_batch")
        check_range(self, 0, names="workers")


def eval_command(arguments: list[str]) -> None:
    names, rest = leading(arguments, "RUN", usage="eval RUN")
    about = "Score the whole validation split, or all of --data." + IMPORTS + _OWN_FLAGS * (not names)
    kind = _run_defaults(names[0], rest).evaluation if names else None
    groups = parse(rest, "eval RUN", about, run=Evaluating(), **({"recipe": unchecked(kind)} if kind else {}))
    given, own = groups["run"], groups.get("recipe", {})
    flags = updated(Evaluating(), given)
    if kind:
        kind(**own)  # its checks
    trained = _trained(names[0], flags, flags.device)
    from paceline.engine.trained import eval_run

    options = {name: given[name] for name in ("micro_batch", "workers", "precision") if given.get(name) is not None}
    scores = on_ranks(functools.partial(eval_run, trained, flags.data, options, own), flags.procs)
    if not is_first_rank():
        return
    if flags.json:
        print_json(scores)
    else:
        print(
            *(f"{name} {f'{value:.4f}' if isinstance(value, float) else value}" for name, value in scores.items()),
            sep="\n",
        )


def sample_command(arguments: list[str]) -> None:
    names, rest = leading(arguments, "RUN", usage="sample RUN")
    about = "Draw from the model." + IMPORTS + _OWN_FLAGS * (not names)
    sampling = _run_defaults(names[0], rest).sampling if names else Sampling
    given = parse(rest, "sample RUN", about, sampling=unchecked(sampling), run=Running())
    options, flags = sampling(**given["sampling"]), updated(Running(), given["run"])
    trained = _trained(names[0], flags, flags.device)
    from paceline.engine.trained import sample_run

    on_ranks(functools.partial(sample_run, trained, options), flags.procs)


def export_command(arguments: list[str]) -> None:
    names, rest = leading(arguments, "RUN", "DEST", usage="export RUN DEST")
    about = "Write DEST/model.safetensors, or the layout that the model's ecosystem loads." + IMPORTS
    flags = updated(Weights(), parse(rest, "export RUN DEST", about, run=Weights())["run"])
    trained = _trained(names[0], flags, "cpu")
    from paceline.engine.trained import export_run

    export_run(trained, Path(names[1]))
    print(names[1])


def source_of(run: Run, moved: str | None) -> RecipeSource:
    stored = run.source()
    return replace(find_recipe(moved), arguments=stored.arguments) if moved else stored


def defaults_for(source: RecipeSource) -> Config:
    if not source.built_in:
        import_torch()  # the user's file is about to, and more slowly
    return load_defaults(source)


def _run_defaults(run: str, arguments: list[str]) -> Config:
    return defaults_for(source_of(local_run(run), flag_value(arguments, "recipe")))


def _trained(name: str, flags: Weights, device: str) -> Any:
    run = local_run(name, every_checkpoint=flags.average > 1 or isinstance(flags.checkpoint, int))
    load = functools.partial(load_recipe, source_of(run, flags.recipe))
    import_torch()
    from paceline.engine.trained import Trained

    return Trained(run, load, flags.checkpoint, device, flags.average)

"""Starting a job, in this process or as several ranks. Nothing here imports torch, so a launcher stays light."""

import copy
import functools
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from paceline.core.errors import UserError
from paceline.core.recipe import Recipe
from paceline.core.request import Request, execution_for
from paceline.core.run import Run
from paceline.core.source import RecipeSource, defaults_of, refuse_while_importing
from paceline.core.summary import summarize
from paceline.launch.ranks import Place, launched_place
from paceline.launch.signals import ProfileRequest

T = TypeVar("T")
Load = Callable[[], Recipe]  # picklable, so that each rank can make its own recipe


def train(
    recipe: Recipe, out: str | os.PathLike[str] | None = None, *, preset: str | None = None, **settings: Any
) -> dict[str, Any]:
    """Train `recipe` into the folder `out`, or resume it there. Returns what `paceline show --json` prints.

    `settings` are the flags of `paceline train`, with underscores: `batch_size=64, procs=2`. With `procs` above 1
    the recipe is pickled for each rank, and the calling script needs an `if __name__ == "__main__":` guard.
    """
    refuse_while_importing()
    defaults, source = defaults_of(recipe), RecipeSource.of(recipe)
    request = Request(source, os.fspath(out or default_out(source, preset)), preset, settings)
    procs = execution_for(request, defaults, Run(request.out)).procs
    run_training(request, functools.partial(copy.copy, recipe), procs)
    return summarize(Run(request.out))


def default_out(source: RecipeSource, preset: str | None) -> str:
    return f"runs/{source.name.lower()}" + (f"-{preset}" if preset else "")


def run_training(request: Request, load: Load, procs: int) -> None:
    place, asked = launched_place(), request.values.get("procs")
    if place and asked not in (None, 1, place.local_world):
        raise UserError(f"--procs is {asked}, but a launcher has started {place.local_world} ranks here. Leave it out.")
    with ProfileRequest():  # or that signal would end a job that is still starting
        on_ranks(functools.partial(_train_rank, request, load), procs)


def on_ranks(job: Callable[[Place], T], procs: int) -> T:
    """Run `job` as the rank that torchrun made us, or else as `procs` ranks of our own."""
    if (place := launched_place()) or procs == 1:
        return job(place or Place())
    from paceline.launch.spawn import run_ranks

    return run_ranks(job, procs)


def _train_rank(request: Request, load: Load, place: Place) -> None:
    from paceline.engine.process import import_torch

    began = time.time()
    with ProfileRequest():
        import_torch()
        from paceline.engine.attempt import run_attempt

        run_attempt(request, load(), place, began)

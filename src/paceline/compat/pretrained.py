"""Using a pretrained model without training it: a run that lasts for one command, and holds its weights at step 0."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from paceline.core.errors import UserError
from paceline.core.request import Request, new_config
from paceline.core.run import Run
from paceline.core.source import RecipeSource, defaults_of
from paceline.data.text.tokenizer import has_tokenizer
from paceline.engine import opening
from paceline.engine.checkpoint.draft import save_now
from paceline.engine.checkpoint.state import state_of
from paceline.engine.loader import Fetcher
from paceline.engine.objective import Objective, build_model
from paceline.recipes import load_recipe
from paceline.recipes.tokenized import TokenizedRecipe


@contextmanager
def as_run(source: RecipeSource, values: dict[str, Any]) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        run = Run(Path(folder, "pretrained"))
        _create(run, Request(source, run.name, values=values))
        yield run


def _create(run: Run, request: Request) -> None:
    recipe = load_recipe(request.source)
    defaults = defaults_of(recipe)
    opening.attach(recipe, new_config(request, defaults), run)
    run.assets.mkdir(parents=True)
    splits = {}
    if recipe.config.data:
        opening.prepare(recipe, run, new=True)
        splits = {"valid": valid} if (valid := Fetcher.of(recipe, "valid")) else {}
    elif isinstance(recipe, TokenizedRecipe):
        recipe.inherit_tokenizer()
        if not has_tokenizer(run.assets):
            raise UserError(f"{recipe.config.init_from} has no vocabulary. Give --data the folder that it learnt from.")
    model = build_model(recipe)
    Objective(recipe, model, torch.device("cpu"), opening.load_start(recipe, model, None)).load(model)
    opening.record_run(request, run, recipe, defaults, splits, model, new=True)
    save_now(run, 0, state_of(model.state_dict(keep_vars=True)))

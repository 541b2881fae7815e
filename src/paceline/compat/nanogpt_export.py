"""A run as a ckpt.pt that nanoGPT samples from and resumes."""

import math
from pathlib import Path

from paceline.core.errors import UserError
from paceline.core.request import stored_config
from paceline.core.run import MOMENTS, Run
from paceline.core.summary import best_validation
from paceline.engine.checkpoint.manifest import newest_sound, read_manifest
from paceline.engine.checkpoint.shards import Stored
from paceline.engine.checkpoint.weights import read_weights
from paceline.engine.opening import attach
from paceline.recipes.checkpoint_files import Progress
from paceline.recipes.gpt import nanogpt
from paceline.recipes.gpt.recipe import Gpt


def export_run(run: Run, folder: Path) -> list[str]:
    """Returns notes."""
    record, recipe = run.record(), Gpt()
    if record["recipe"]["name"] != "gpt" or record["config"]["block"] != "gpt2":
        raise UserError(f"nanoGPT loads only GPT-2's block, which {run} doesn't have. Train gpt with --block gpt2.")
    if Run(folder).exists() or folder.is_file():
        raise UserError(f"{folder} is a run or a file. Name another folder for {nanogpt.CHECKPOINT}.")
    if (step := newest_sound(run)) is None:
        raise UserError(f"{run} has no checkpoint yet. Let it train until it saves one, or stop it with Ctrl-C.")
    attach(recipe, stored_config(recipe.config, record), run)
    checkpoint, config = run.checkpoint(step), recipe.config
    weights = dict(read_weights(checkpoint))
    state = dict(Stored(checkpoint, read_manifest(checkpoint), "optimizer/")) if config.optimizer == "adamw" else {}
    moments = {
        kind: {name.removesuffix(f"/{kind}"): value for name, value in state.items() if name.endswith(f"/{kind}")}
        for kind in (MOMENTS if state else ())
    }
    best = (best_validation(run) or {}).get("loss", math.inf)
    nanogpt.write(folder, config, recipe.tokenizer, weights, Progress(step, moments), best)
    notes = [f"step {step} of {run} is now {folder / nanogpt.CHECKPOINT}."]
    if config.gelu != "exact":
        notes.append("nanoGPT has the exact GELU and this run the tanh form, so its logits will differ slightly.")
    if not state:
        notes.append("the run's optimizer isn't AdamW, so nanoGPT's will start afresh.")
    return notes

"""`train`, `resume` and `verify`."""

import functools
from dataclasses import dataclass
from typing import Any

from paceline.cli.flags import UnknownFlag, is_first_rank, leading, parse, print_json, read_config_file
from paceline.cli.main import COMMANDS
from paceline.cli.showing import outcome
from paceline.cli.using import IMPORTS, RecipePlace, defaults_for, source_of
from paceline.core.config import ALTERNATIVES, Config, Device, Execution
from paceline.core.errors import UserError
from paceline.core.request import Request, execution_for, preset_values
from paceline.core.run import Run
from paceline.core.summary import summarize
from paceline.core.values import suggestion
from paceline.engine.api import default_out, run_training
from paceline.engine.parallel.deepspeed_file import read_deepspeed
from paceline.engine.process import import_torch
from paceline.engine.remote import is_mirror, local_run, with_local_out
from paceline.recipes import BUILT_IN, find_recipe, load_recipe


@dataclass(frozen=True)
class Choosing:
    preset: str | None = None
    """A named set of settings. The config file overrides it, and flags override both."""
    config: str | None = None
    """A TOML file of settings, with the flags' names as its keys."""
    json: bool = False
    """Print the result as JSON."""


@dataclass(frozen=True)
class Training(Choosing):
    out: str | None = None
    """The run's folder; runs/RECIPE-PRESET by default. If the run exists, it is resumed. A URL is a --mirror."""


@dataclass(frozen=True)
class Verifying(Choosing):
    device: Device = "auto"
    """Where to compute the gradients."""


@dataclass(frozen=True)
class Resuming(RecipePlace):
    steps: int | None = None
    """A new length for the run, and for its schedule."""
    decay_steps: int | None = None
    """A new length for the schedule alone."""
    data: str | None = None
    """Where the run's data is now, if it has moved."""
    out: str | None = None
    """For a run at a URL: the folder to bring it to; one in the cache by default."""
    json: bool = False
    """Print the result as JSON."""


def train_command(arguments: list[str]) -> None:
    about = "Train a recipe. The same command resumes the run."
    request, own, defaults = request_from("train", about, arguments, run=Training(), execution=Execution())
    _launch(request, defaults, own.get("json", False))


def resume_command(arguments: list[str]) -> None:
    names, rest = leading(arguments, "RUN", usage="resume RUN")
    about = "Go on from the newest sound checkpoint. Flags keep their last values, but not --stop-at or --profile."
    try:
        given = parse(rest, "resume RUN", about + IMPORTS, run=Resuming(), execution=Execution())
    except UnknownFlag as error:
        if names and error.flag[2:].replace("-", "_") in {*local_run(names[0]).record()["config"], "preset"}:
            raise UserError(
                f"{error.flag} is part of the experiment, which is fixed for a run. To change it, start a new run"
                f" with: paceline train RECIPE --init-from {names[0]} --out NEW"
            ) from None
        raise
    own = given["run"]
    run = local_run(names[0], own.get("out"))
    values = given["execution"] | {n: own[n] for n in ("steps", "decay_steps", "data") if own.get(n) is not None}
    if is_mirror(names[0]):  # which may have been copied there from where the run last wrote
        values = {"mirror": names[0]} | values
    request = Request(source_of(run, own.get("recipe")), run.name, run.record()["preset"], values, resume=True)
    _launch(request, defaults_for(request.source), own.get("json", False))


def verify_command(arguments: list[str]) -> int:
    about = "Check that the gradient doesn't depend on how a batch is split. Exits with 1 if it does."
    request, own, _ = request_from("verify", about, arguments, run=Verifying())
    import_torch()
    from paceline.engine.verify import verify_recipe

    result = verify_recipe(request, load_recipe(request.source), own.get("device", "auto"))
    if own.get("json"):
        print_json(result)
    else:
        verdict = "doesn't depend" if result["independent"] else "depends"
        print(
            f"The gradient {verdict} on how a batch is split: whole and in pieces of {result['pieces']},"
            f" it differs by {result['difference']:.1e} of its size.",
            *result["notes"],
            sep="\n",
        )
    return 0 if result["independent"] else 1


def check_command(arguments: list[str]) -> bool:
    """Refuse now what would otherwise fail after hours in a queue. Returns whether the command trains."""
    if arguments[0] not in COMMANDS:
        raise UserError(f"There is no command {arguments[0]}. {suggestion(arguments[0], COMMANDS)}")
    # A user's recipe isn't imported: what it needs may exist only in the job's container.
    if arguments[0] == "train" and arguments[1:2] and ":" not in arguments[1]:
        request, _, defaults = request_from("train", "", arguments[1:], run=Training(), execution=Execution())
        request.experiment(defaults)
        if deepspeed := execution_for(request, defaults, Run(request.out)).deepspeed:
            read_deepspeed(deepspeed)
    return arguments[0] == "resume" or "train" in arguments[:2]


def request_from(
    command: str, about: str, arguments: list[str], **groups: Any
) -> tuple[Request, dict[str, Any], Config]:
    """What the recipe, the config file and the flags ask for; the command's own flags; the recipe's defaults."""
    names, rest = leading(arguments, "RECIPE", usage=f"{command} RECIPE")
    if names:
        defaults = defaults_for(source := find_recipe(names[0]))
        about += f" Presets: {', '.join(Config.presets | defaults.presets)}."
    else:  # only --help, which exits
        defaults = Config()
        about += f" RECIPE is {', '.join(BUILT_IN)} or FILE.py:Class; name one to see its own flags."
    given = parse(rest, f"{command} {names[0] if names else 'RECIPE'}", about, **groups, experiment=defaults)
    own, flags = given["run"], given["experiment"] | given.get("execution", {})
    stored = read_config_file(own["config"]) if own.get("config") else {}
    own = {name: str(stored.pop(name)) for name in ("preset", "out") if name in stored} | own
    for pair in ALTERNATIVES:
        if flags.keys() & pair:  # the command line's replaces the file's, in either unit
            stored = {name: value for name, value in stored.items() if name not in pair}
    preset_values(defaults, own.get("preset"))
    out = own.get("out") or default_out(source, own.get("preset"))
    return Request(source, out, own.get("preset"), stored | flags), own, defaults


def _launch(request: Request, defaults: Config, as_json: bool) -> None:
    run = Run((request := with_local_out(request)).out)
    run_training(request, defaults, functools.partial(load_recipe, request.source))
    if is_first_rank():
        summary = summarize(run)
        print_json(summary) if as_json else print(outcome(summary))

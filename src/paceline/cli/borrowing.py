"""`nanogpt`, `fairseq`, `signllava` and `--from-env`, which run the native command that they amount to.

Also `eval`, `sample` and `export` of a recipe with `--init-from`, through which those use other tools' checkpoints.
"""

import shlex
from collections.abc import Callable
from typing import Any

from paceline.cli.flags import is_first_rank, parse, wants_help
from paceline.cli.main import dispatch, without_local_rank
from paceline.compat.command import Command, split_flags
from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.core.values import field_types, suggestion
from paceline.engine.process import import_torch
from paceline.recipes import find_recipe, load_defaults

Translation = Callable[[list[str]], Command]

_PRINT = "--print-command"
_COMMON = f"""
{_PRINT} prints the native command, and doesn't run it.
Native flags, such as --procs or --stop-at, go after --."""


def nanogpt_command(arguments: list[str]) -> int:
    from paceline.compat import nanogpt, nanogpt_keys

    def listed(keys: dict[str, Any]) -> str:
        return "".join(f"\n  --{key}={value!r}" for key, value in keys.items())

    about = (
        "usage: paceline nanogpt train|sample [CONFIG.py ...] [--key=value ...]\n"
        "       paceline nanogpt export RUN DEST\n\n"
        "nanoGPT's train.py and sample.py; and a run as DEST/ckpt.pt.\n\n"
        f"The keys of train:{listed(nanogpt_keys.TRAIN)}\n\nThe keys of sample:{listed(nanogpt_keys.SAMPLE)}"
    )
    if arguments[:1] == ["export"] and _PRINT in arguments:
        raise UserError(f"No native command writes a ckpt.pt. Leave out {_PRINT}.")
    return _tool("nanogpt", about, arguments, train=nanogpt.train, sample=nanogpt.sample, export=nanogpt.export)


def fairseq_command(arguments: list[str]) -> int:
    from paceline.compat import fairseq

    if wants_help(arguments) and arguments[0] in ("train", "generate"):
        getattr(fairseq, arguments[0])(["--help"])  # which exits
    about = (
        "usage: paceline fairseq train|generate DATA [flags]\n\n"
        "fairseq-train, fairseq-generate and NVIDIA's Transformer, on a binarised directory.\n"
        "Each takes --help, which lists its flags."
    )
    return _tool("fairseq", about, arguments, train=fairseq.train, generate=fairseq.generate)


def signllava_command(arguments: list[str]) -> int:
    from paceline.compat import signllava

    about = (
        "usage: paceline signllava train --yaml_args FILE [--deepspeed FILE] [--gradient_accumulation_steps N]\n"
        "                                [--report_to wandb|none] [--KEY VALUE ...]\n"
        "       paceline signllava generate --yaml_args FILE\n\n"
        "Sign_LLaVA's training and generation. The file's keys win over the flags."
    )
    return _tool("signllava", about, arguments, train=signllava.train, generate=signllava.generate)


def from_environment(name: str, arguments: list[str]) -> int:
    from paceline.compat import environment

    return _run(getattr(environment, name), [word for word in arguments if word != "--from-env"], [])


def from_pretrained(name: str, arguments: list[str]) -> int:
    """The recipe's settings, other than those that the command has too, describe the model."""
    source = find_recipe(arguments[0])
    defaults = load_defaults(source)
    own = field_types(defaults.sampling) if name == "sample" else {}
    settings, others = split_flags(arguments[1:], field_types(type(defaults)).keys() - own)
    values = parse(settings, f"{name} {arguments[0]}", "", experiment=defaults)["experiment"]
    import_torch()
    from paceline.compat.pretrained import as_run

    with as_run(source, values) as run:
        return dispatch([name, str(run), *others])


def _tool(tool: str, about: str, arguments: list[str], **commands: Translation) -> int:
    arguments = without_local_rank(arguments, anywhere=True)
    if not arguments or wants_help(arguments):
        print(about, _COMMON, sep="\n")
        return 0
    name, *rest = arguments
    if name not in commands:
        raise UserError(f"paceline {tool} has no command {name}. {suggestion(name, commands)}")
    end = rest.index("--") if "--" in rest else len(rest)
    return _run(commands[name], rest[:end], rest[end + 1 :])


def _run(translate: Translation, theirs: list[str], native: list[str]) -> int:
    command = translate([word for word in theirs if word != _PRINT])
    words = [*command.words, *(word for word in native if word != _PRINT)]
    printing = _PRINT in theirs + native
    if is_first_rank():
        for note in command.notes:
            say(f"Note: {note}")
        if printing and command.words:
            print(shlex.join(["paceline", *words]))
    return dispatch(words) if command.words and not printing else 0

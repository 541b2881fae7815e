"""What users may rely on: every command's flags, and the public Python names with their parameters.

Running this file adds what is new to surface.json. Nothing is ever taken out of that.
"""

import dataclasses
import inspect
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import cli

import paceline
from paceline.cli.main import COMMANDS
from paceline.recipes import BUILT_IN, find_recipe, load_defaults

FROZEN = Path(__file__).with_name("surface.json")


@mock.patch.dict(os.environ, COLUMNS="500", NO_COLOR="1")  # so that no flag is broken over two lines
def surface():
    commands = [*COMMANDS, *(f"train {name}" for name in BUILT_IN), "fairseq train", "fairseq generate"]
    commands += ["prepare text", "prepare parallel", "prepare images", "trace merge", "trace serve"]
    found = {name: re.findall(r"(?<![\w-])--[a-z][\w-]*", cli(*name.split(), "--help").out) for name in commands}
    for name in BUILT_IN:
        config = load_defaults(find_recipe(name))
        found[f"presets of {name}"] = list(config.presets)
        found[f"sample and eval of {name}"] = _fields(config.sampling) + _fields(config.evaluation)
    found["python"] = [*paceline.__all__, *_parameters("train", paceline.train)]
    found["Config"], found["Sampling"] = _fields(paceline.Config), _fields(paceline.Sampling)
    methods = inspect.getmembers(paceline.Recipe, inspect.isfunction)
    found["Recipe"] = [part for name, method in methods if name[0] != "_" for part in _parameters(name, method)]
    return {name: sorted(set(words)) for name, words in found.items()}


def _fields(kind):
    return [field.name for field in dataclasses.fields(kind)] if kind else []


def _parameters(name, function):
    return [f"{name}:{place}:{parameter}" for place, parameter in enumerate(inspect.signature(function).parameters)]


if __name__ == "__main__":
    before = json.loads(FROZEN.read_text()) if FROZEN.exists() else {}
    merged = before | {name: sorted({*before.get(name, ()), *words}) for name, words in surface().items()}
    FROZEN.write_text("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in merged.items()) + "\n}\n")

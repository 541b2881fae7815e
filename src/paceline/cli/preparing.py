"""`prepare`."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from paceline.cli.flags import leading, parse, print_json
from paceline.core.config import flag
from paceline.core.errors import UserError
from paceline.core.values import field_types, updated
from paceline.data.text.options import TextOptions

_USAGE = "prepare text SOURCE... --out DIR"
_ABOUT = (
    "Tokenise files, folders and globs of plain text, JSONL and Parquet, compressed or not."
    " If it is interrupted, the same command goes on where it was."
)


@dataclass(frozen=True)
class Preparing:
    out: str | None = None
    """The folder to fill, which `train --data` then takes."""
    skip_bad_lines: bool = False
    """Count and leave out lines of JSONL that can't be read, and don't stop at them."""
    json: bool = False
    """Print the result as JSON."""


def prepare_command(arguments: list[str]) -> None:
    kinds, rest = leading(arguments, "text", usage=_USAGE)
    if kinds not in ([], ["text"]):
        raise UserError(f"There is no kind of data {kinds[0]} to prepare. Write: paceline {_USAGE}")
    sources, others = _sources(rest)
    given = parse(others, _USAGE, _ABOUT, output=Preparing(), text=TextOptions())
    flags, options = updated(Preparing(), given["output"]), updated(TextOptions(), given["text"])
    if not sources or flags.out is None:
        raise UserError(f"Say what to read and where to write: paceline {_USAGE}")
    from paceline.data.text.prepare import prepare_text

    manifest = prepare_text(sources, Path(flags.out).expanduser(), options, skip_bad_lines=flags.skip_bad_lines)
    result = {name: manifest[name] for name in ("tokens", "train_tokens", "documents", "problems")}
    result |= {"valid_tokens": result["tokens"] - result["train_tokens"], "files": len(manifest["sources"])}
    result |= {"vocabulary": manifest["tokenizer"]["size"], "bytes_per_token": int(manifest["dtype"][-1])}
    if flags.json:
        print_json(result)
    else:
        print(
            f"{flags.out}: {result['train_tokens']:,} training and {result['valid_tokens']:,} validation tokens,"
            f" with a vocabulary of {result['vocabulary']:,}"
            f" (documents: {result['documents']:,}, files: {result['files']:,})"
        )


def _sources(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The words that are neither flags nor their values, wherever they stand; and the rest."""
    switches = [flag(name) for name, kind in field_types(Preparing).items() if kind is bool]
    sources: list[str] = []
    others: list[str] = []
    for previous, word in itertools.pairwise(["", *arguments]):
        is_value = previous.startswith("--") and "=" not in previous and previous not in switches
        (others if is_value or word.startswith("-") else sources).append(word)
    return sources, others

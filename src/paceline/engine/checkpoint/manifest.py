"""A checkpoint's manifest: what it says, whether the files agree with it, and which checkpoint to use."""

import json
from pathlib import Path
from typing import Any

from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.core.files import check_format, json_digest, sha256_of, write_json
from paceline.core.run import MANIFEST, Run

FORMAT = 1


class Damaged(Exception):
    """A checkpoint's files are not the ones that were written."""


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    content = {"format": FORMAT} | content
    write_json(folder / MANIFEST, content | {"checksum": json_digest(content)})


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        sound = manifest.pop("checksum") == json_digest(manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise Damaged(f"{MANIFEST} is damaged")
    check_format(folder, manifest["format"], FORMAT)
    if any(Path(name).name != name for name in manifest["files"]):
        raise Damaged(f"{MANIFEST} names a file outside the checkpoint")
    return manifest


def check_file(path: Path, entry: dict[str, Any]) -> None:
    try:
        if (size := path.stat().st_size) != entry["bytes"]:
            raise Damaged(f"{path.name} has {size:,} bytes, not {entry['bytes']:,}")
        if sha256_of(path) != entry["sha256"]:
            raise Damaged(f"{path.name} fails its checksum")
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None


def verify(run: Run, step: int) -> None:
    folder = run.checkpoint(step)
    manifest = read_manifest(folder)
    if manifest["step"] != step:
        raise Damaged(f"it holds step {manifest['step']}")
    for name, entry in manifest["files"].items():
        check_file(folder / name, entry)


def newest_sound(run: Run) -> int | None:
    """The step of the newest checkpoint that verifies, naming those that don't. None if the run has none at all."""
    steps = run.saved_steps()
    for step in reversed(steps):
        try:
            verify(run, step)
        except Damaged as damage:
            say(f"Skipping the damaged checkpoint {run.checkpoint(step).name}: {damage}.")
        else:
            return step
    if steps:
        raise UserError(
            f"Every checkpoint in {run.checkpoints} is damaged. Restore one from a copy, or delete them to train"
            " again from the first step."
        )
    return None

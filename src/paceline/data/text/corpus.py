"""Prepared text, opened for training: its manifest, its two splits, and their windows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.core.errors import UserError
from paceline.core.files import json_digest, read_record, write_json
from paceline.data.text.tokenizer import Tokenizer, load_tokenizer
from paceline.data.text.tokens import TokenFile

FORMAT = 1
MANIFEST = "prepared.json"
PADDING = -100  # the target that torch's cross-entropy ignores


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_record(folder / MANIFEST, FORMAT)
    if manifest.pop("checksum", None) != json_digest(manifest):
        raise UserError(f"{folder / MANIFEST} is damaged. Delete {folder} and prepare the text again.")
    return manifest


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "kind": "text"} | manifest
    write_json(folder / MANIFEST, manifest | {"checksum": json_digest(manifest)})


def is_prepared(path: Path) -> bool:
    return (path / MANIFEST).is_file()


@dataclass(frozen=True)
class Windows:
    """A stretch of tokens as samples of `context` predictions. Each token but the first is a target once."""

    tokens: TokenFile
    start: int
    stop: int
    context: int
    fingerprint: str

    def __len__(self) -> int:
        return max(0, -(-(self.stop - self.start - 1) // self.context))

    def fetch_batch(self, indices: NDArray[np.int64], keys: object) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Inputs and targets. The last window of the stretch may be short, and is padded."""
        rows = np.full((len(indices), self.context + 1), PADDING, np.int64)
        for row, index in zip(rows, indices.tolist(), strict=True):
            start = self.start + index * self.context
            ids = self.tokens.read(start, min(start + self.context + 1, self.stop))
            row[: len(ids)] = ids
        return np.maximum(rows[:, :-1], 0), rows[:, 1:].copy()


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        if "fingerprint" not in self.manifest:
            raise UserError(f"{folder} is only partly prepared. Run the same `paceline prepare` again to finish it.")
        self.tokens = TokenFile(folder, self.manifest["dtype"], self.manifest["tokens"])

    def suits(self, tokenizer: Tokenizer) -> bool:
        """Whether the ids here mean what they mean to `tokenizer`."""
        same = self.manifest["tokenizer"]["digest"] == tokenizer.digest()
        return same or load_tokenizer(self.folder).vocabulary() == tokenizer.vocabulary()

    def windows(self, split: str, context: int) -> Windows:
        """`split` is "train", "valid" or "all"."""
        total, boundary = self.tokens.count, self.manifest["train_tokens"]
        start, stop = {"train": (0, boundary), "valid": (boundary, total), "all": (0, total)}[split]
        identity = [self.manifest["fingerprint"], self.manifest["tokenizer"]["digest"], start, stop]
        return Windows(self.tokens, start, stop, context, json_digest(identity))

"""The two layouts of clips on disk: Sign_LLaVA's, and a table of text and .npy files. docs/sign.md shows both."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.data.clips.clip import Clip, Stored
from paceline.data.text.decode import read_text
from paceline.data.text.lines import tsv_rows

_SPLIT_NAMES = {"train": ("train",), "valid": ("dev", "valid", "val", "validation"), "test": ("test",)}
_TEXT_COLUMNS = ("text", "translation")


def annotation_files(folder: Path) -> dict[str, Path]:
    """The file that lists each split's clips, for the splits that a folder has."""
    files = {file.name.lower(): file for file in folder.glob("*")}
    found = {}
    for split, spellings in _SPLIT_NAMES.items():
        names = [name for word in spellings for name in (f"annotation.{word}.json", f"{word}.tsv", f"{word}.csv")]
        if name := next((name for name in names if name in files), None):
            found[split] = files[name]
    return found


def read_clips(file: Path) -> list[Clip]:
    """The clips in an annotation file or a table, each video's in their order."""
    return _sign_llava(file) if file.suffix.lower() == ".json" else _table(file)


def _sign_llava(file: Path) -> list[Clip]:
    split = file.stem.rpartition(".")[2]
    clips, strays = [], []
    try:
        for video, entries in _json(file).items():
            order = entries["clip_order"]
            clips += [Clip(video, name, dict(entries[name])) for name in order if name in entries]
            described = {name for name, entry in entries.items() if isinstance(entry, dict)}
            strays += [f"{video}/{name}" for name in sorted(described ^ set(order))]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{file} is not an annotation file. Give each video a clip_order and an entry for each clip."
        ) from None
    if strays:
        say(f"Note: {len(strays)} clips in {file.name} lack an entry or a place in clip_order, such as {strays[0]}.")
    for clip in clips:
        _check_types(clip, file)
    for metadata in sorted(
        path for depth in ("", "*/", "*/*/") for path in file.parent.glob(f"{depth}metadata_*.{split}.json")
    ):
        stem, shards = metadata.stem.removeprefix("metadata_"), _json(metadata)
        for clip in clips:
            shard = metadata.with_name(f"{stem}.{shards.get(clip.video)}.h5")
            clip.streams[stem.removesuffix(f".{split}")] = Stored(shard, f"{clip.video}/{clip.name}")
    return clips


def _check_types(clip: Clip, file: Path) -> None:
    for key in ("translation", "paraphrases", "keywords"):
        value = clip.annotation.get(key)
        texts = [value] if key == "translation" else value
        if value is not None and not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            wanted = "text" if key == "translation" else "a list of texts"
            raise UserError(f"{file}: the {key} of {clip.video}/{clip.name} is {value!r}. Make it {wanted}.")


def _json(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Mend it, or copy it again.") from None


def _rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    text = read_text(file).lstrip("\n")
    delimiter = max("\t,;", key=text.partition("\n")[0].count)
    return tsv_rows(file) if delimiter == "\t" else enumerate(csv.reader(io.StringIO(text), delimiter=delimiter), 1)


def _table(file: Path) -> list[Clip]:
    rows = _rows(file)
    header = [name.strip().lower() for name in next(rows, (0, []))[1]]
    column = next((name for name in _TEXT_COLUMNS if name in header), "")
    records = {}
    for number, cells in rows:
        if any(cell.strip() for cell in cells):
            if len(cells) != len(header):
                raise UserError(f"{file}, row {number}: {len(cells)} columns, not {len(header)}. Mend that row.")
            records[number] = dict(zip(header, map(str.strip, cells), strict=True))
    streams = [name for name in header if any(row[name].lower().endswith(".npy") for row in records.values())]
    clips: dict[tuple[str, str], Clip] = {}
    for number, row in records.items():
        name = row.get("clip") or row.get("id") or f"row-{number}"
        annotation: dict[str, Any] = {"translation": row.get(column, "")}
        for key in {"paraphrases", "keywords"} & row.keys():
            annotation[key] = [item.strip() for item in row[key].split("|") if item.strip()]
        stored = {stream: Stored(file.parent / row[stream].replace("\\", "/")) for stream in streams}
        clip = Clip(row.get("video") or name, name, annotation, stored)
        if clips.setdefault((clip.video, name), clip) is not clip:
            raise UserError(f"{file}, row {number}: the clip {name} is there twice. Give each its own name.")
    return list(clips.values())

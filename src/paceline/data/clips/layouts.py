"""The two layouts of clips on disk: Sign_LLaVA's, and a table of text and .npy files. docs/sign.md shows both."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from paceline.core.errors import UserError
from paceline.data.clips.clip import Clip, Stored
from paceline.data.text.decode import read_text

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
    try:
        clips = [
            Clip(video, name, dict(entries[name]))
            for video, entries in _json(file).items()
            for name in entries["clip_order"]
            if name in entries
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{file} is not an annotation file. Give each video a clip_order and an entry for each clip."
        ) from None
    for metadata in sorted(
        path for depth in ("", "*/", "*/*/") for path in file.parent.glob(f"{depth}metadata_*.{split}.json")
    ):
        stem, shards = metadata.stem.removeprefix("metadata_"), _json(metadata)
        for clip in clips:
            shard = metadata.with_name(f"{stem}.{shards.get(clip.video)}.h5")
            clip.streams[stem.removesuffix(f".{split}")] = Stored(shard, f"{clip.video}/{clip.name}")
    return clips


def _json(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Mend it, or copy it again.") from None


def _table(file: Path) -> list[Clip]:
    text = read_text(file).lstrip("\n")
    delimiter = max("\t,;", key=text.partition("\n")[0].count)
    rows = csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter, quoting=csv.QUOTE_MINIMAL)
    if delimiter == "\t":  # where a quotation mark is only text, and so is a lone carriage return
        rows = (line.split("\t") for line in text.split("\n"))  # type: ignore[assignment]
    header = [name.strip().lower() for name in next(rows, [])]
    if not (column := next((name for name in _TEXT_COLUMNS if name in header), None)):
        raise UserError(f"{file} has no column named text. Start it with a header row, such as: text<TAB>features")
    records = {}
    for number, cells in enumerate(rows, 2):
        if any(cell.strip() for cell in cells):
            if len(cells) != len(header):
                raise UserError(f"{file}, row {number}: {len(cells)} columns, not {len(header)}. Mend that row.")
            records[number] = dict(zip(header, map(str.strip, cells), strict=True))
    streams = [name for name in header if any(row[name].lower().endswith(".npy") for row in records.values())]
    clips: dict[tuple[str, str], Clip] = {}
    for number, row in records.items():
        name = row.get("clip") or row.get("id") or f"row-{number}"
        annotation: dict[str, Any] = {"translation": row[column]}
        for key in {"paraphrases", "keywords"} & row.keys():
            annotation[key] = [item.strip() for item in row[key].split("|") if item.strip()]
        stored = {stream: Stored(file.parent / row[stream].replace("\\", "/")) for stream in streams}
        clip = Clip(row.get("video") or name, name, annotation, stored)
        if clips.setdefault((clip.video, name), clip) is not clip:
            raise UserError(f"{file}, row {number}: the clip {name} is there twice. Give each its own name.")
    return list(clips.values())

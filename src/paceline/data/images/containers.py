"""The files that hold images: an image itself, a tar, a zip, or Parquet as Hugging Face stores them.

Each lists its images in a fixed order, and can read one again from the `place` that it gave for it.
"""

import functools
import itertools
import json
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.core.errors import UserError, require
from paceline.data.sources import inner_suffix, open_content, visible

SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
SUFFIXES += (".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif")
_ROWS_AT_ONCE = 16


@dataclass
class Entry:
    name: str  # within its file; empty if it is the file
    content: bytes
    place: int = 0
    label: str | None = None  # its class, where that isn't given by a folder
    fault: str | None = None  # why there is no content


class Container:
    """A file that is one image, and the base of those that hold many."""

    seekable = True

    def __init__(self, path: Path) -> None:
        self.path = path

    def count(self, most: int | None) -> int:
        """How many images there are. It may stop counting at `most`."""
        return 1

    def entries(self) -> Iterator[Entry]:
        try:
            yield Entry("", self.path.read_bytes())
        except PermissionError:
            yield Entry("", b"", fault="you have no permission to read it")
        except FileNotFoundError:
            yield Entry("", b"", fault="it is a link to nothing")

    def read(self, place: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(place)
            return file.read(size)


class Tar(Container):
    """A WebDataset shard is one too: there, NAME.cls beside NAME.jpg holds the image's class."""

    @functools.cached_property
    def seekable(self) -> bool:  # type: ignore[override]
        with open_content(self.path) as (content, raw):
            return content is raw

    def count(self, most: int | None) -> int:
        return sum(1 for _ in itertools.islice((m for _, m in self._members() if is_image(m.name)), most))

    def entries(self) -> Iterator[Entry]:
        for _, members in itertools.groupby(self._members(), lambda pair: PurePosixPath(pair[1].name).with_suffix("")):
            images, label = [], None
            for archive, member in members:
                if is_image(member.name) and not member.isfile():
                    images.append(Entry(member.name, b"", fault="it is a link; pack with tar -h --hard-dereference"))
                elif is_image(member.name):
                    images.append(Entry(member.name, archive.extractfile(member).read(), member.offset_data))
                elif member.name.endswith(".cls") and member.isfile():
                    label = archive.extractfile(member).read().decode(errors="replace").strip()
            for image in images:
                image.label = label
                yield image

    def _members(self) -> Iterator[tuple[Any, tarfile.TarInfo]]:
        with open_content(self.path) as (content, raw):
            try:
                with tarfile.open(fileobj=content, mode="r:") as archive:
                    while member := archive.next():
                        archive.members.clear()  # type: ignore[attr-defined]  # or it would remember them all
                        if content is raw and member.offset_data + member.size > self.path.stat().st_size:
                            raise tarfile.ReadError("it ends inside a file")
                        if not member.isdir() and PurePosixPath(member.name).name:
                            yield archive, member
                    # tarfile takes a damaged header, or a cut between two files, for the end.
                    rest = content.read(tarfile.RECORDSIZE)
                    if content.tell() < archive.offset + tarfile.BLOCKSIZE or any(rest):
                        raise tarfile.ReadError("it doesn't end as a tar does")
            except tarfile.TarError as error:
                raise _damaged(self.path, error) from None


class Zip(Container):
    @functools.cached_property
    def _archive(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(self.path)
        except zipfile.BadZipFile as error:
            raise _damaged(self.path, error) from None

    def _places(self) -> list[tuple[str, int]]:
        names = (info.filename.replace("\\", "/") for info in self._archive.infolist())
        return sorted((name, place) for place, name in enumerate(names) if is_image(name))

    def count(self, most: int | None) -> int:
        return len(self._places())

    def entries(self) -> Iterator[Entry]:
        for name, place in self._places():
            try:
                yield Entry(name, self.read(place, 0), place)
            except (zipfile.BadZipFile, zlib.error) as error:
                yield Entry(name, b"", fault=f"it is damaged ({error})")
            except RuntimeError:
                raise UserError(
                    f"{self.path} is encrypted, or packed in a way that Python can't read. Unpack it."
                ) from None

    def read(self, place: int, size: int) -> bytes:
        return self._archive.read(self._archive.infolist()[place])


class Parquet(Container):
    @functools.cached_property
    def _file(self) -> Any:
        parquet = require("pyarrow.parquet", f"Reading {self.path}")
        try:
            return parquet.ParquetFile(self.path, buffer_size=2**20)
        except ValueError as error:
            raise _damaged(self.path, error) from None

    @functools.cached_property
    def _column(self) -> str:
        kinds = {field.name: str(field.type) for field in self._file.schema_arrow}
        found = [name for name, kind in kinds.items() if re.match(r"(struct<.*bytes: )?(large_)?binary", kind)]
        if not found:
            raise UserError(f"{self.path} has no column of images among {', '.join(kinds)}. Give another file.")
        return next((name for name in found if name.lower() in ("image", "img")), found[0])

    def count(self, most: int | None) -> int:
        return self._file.metadata.num_rows

    def entries(self) -> Iterator[Entry]:
        schema = self._file.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        named = {key: kind["names"] for key, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        column = next((name for name in ("label", "labels", *named) if name in schema.names), None)
        names: dict[Any, str] = dict(enumerate(named.get(column, [])))
        batches = self._file.iter_batches(_ROWS_AT_ONCE, columns=[self._column, *filter(None, [column])])
        try:
            for place, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                label, content = row.get(column), _bytes_of(row[self._column])
                label = str(names.get(label, label)) if isinstance(label, int | str) and label != -1 else ""
                yield Entry(f"row {place}", content, place, label, None if content else "the row holds no bytes")
        except (OSError, ValueError) as error:
            raise _damaged(self.path, error) from None

    def read(self, place: int, size: int) -> bytes:
        for group in range(self._file.num_row_groups):
            if place < (rows := self._file.metadata.row_group(group).num_rows):
                table = self._file.read_row_group(group, [self._column], use_threads=False)
                return _bytes_of(table[0][place].as_py())
            place -= rows
        return b""


def container_for(path: Path) -> Container | None:
    """None for a file that holds no images, such as a caption."""
    if path.suffix.lower() in SUFFIXES:
        return Container(path)
    if path.name == "metadata.parquet":  # captions, in Hugging Face's layout of a folder
        return None
    kind = {".tar": Tar, ".tgz": Tar, ".zip": Zip, ".parquet": Parquet}.get(inner_suffix(path))
    return kind(path) if kind else None


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and all(visible(part) or part == ".." for part in PurePosixPath(name).parts)


def _bytes_of(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged or cut short ({error}). Download or copy it again.")

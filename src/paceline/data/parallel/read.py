"""Finding sentence pairs, in two line-aligned files or in one table, and reading them as a stream."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.data.parallel.options import ParallelOptions
from paceline.data.sources import Missing, inner_suffix
from paceline.data.text.lines import read_lines, tsv_rows

_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "dev": "valid",
}
_HEADERS = [("source", "target"), ("src", "tgt"), ("src", "trg")]


@dataclass(frozen=True)
class Bitext:
    """A source file and a target file, or one table."""

    files: tuple[Path, ...]
    options: ParallelOptions
    named: bool = False  # by the user, and not just found in a folder

    @property
    def split(self) -> str | None:
        return _SPLITS.get(re.split("[^a-z]", self.files[0].name.lower())[0])

    def pairs(self) -> Iterator[tuple[str, str]]:
        rows = self._rows() if len(self.files) == 1 else zip(*map(read_lines, self.files), strict=False)
        return ((source.strip(), target.strip()) for source, target in rows)

    def count(self) -> int:
        """How many pairs there are. Sides of unequal length are refused, unless the extra lines are blank."""
        if len(self.files) == 1:
            first_row = next(tsv_rows(self.files[0]), (0, []))[1]
            if first_row and all(cell.strip().isalpha() for cell in first_row) and not self._header(first_row):
                say(f"Note: the first row of {self.files[0].name} is read as a pair: {' -> '.join(first_row)}.")
            return sum(1 for _ in self._rows())
        (first, first_used), (second, second_used) = map(_line_counts, self.files)
        if max(first_used, second_used) > min(first, second):
            raise UserError(
                f"{self.files[0]} has {first} lines and {self.files[1]} has {second}, so they can't be paired."
                " Each line of one must translate the same line of the other."
            )
        return min(first, second)

    def _rows(self) -> Iterator[tuple[str, str]]:
        (path,) = self.files
        rows = tsv_rows(path)
        if (first := next(rows, None)) is None:
            return
        if header := self._header(first[1]):
            (source, target), width = header, len(first[1])
        else:
            (source, target), width, rows = (0, 1), 2, itertools.chain([first], rows)
        for number, cells in rows:
            if len(cells) != width:
                raise UserError(
                    f"{path}, line {number}: {len(cells)} columns, not {width}. Give two tab-separated columns, or"
                    " a header row that names --source and --target."
                )
            yield cells[source], cells[target]

    def _header(self, row: list[str]) -> tuple[int, int] | None:
        """The columns of the source and the target, if a table's first row is a header."""
        names = [name.strip().lower() for name in row]
        asked = ((self.options.source or "").lower(), (self.options.target or "").lower())
        for source, target in (asked, *_HEADERS):
            if source and target and {source, target} <= set(names):
                return names.index(source), names.index(target)
        if set(filter(None, asked)) & set(names) or all(re.fullmatch("[a-z]{2}", name.strip()) for name in row):
            raise UserError(
                f"{self.files[0]} has the columns {', '.join(names)}. Give --source and --target two of them."
            )
        return None


def find_bitexts(sources: Sequence[str], options: ParallelOptions) -> list[Bitext]:
    """The pairs in each source: a folder, a table, one side's file, or the start that two files' names share."""
    found = []
    for source in sources:
        path = Path(source).expanduser().absolute()
        if path.is_file() and inner_suffix(path) not in (f".{options.source}".lower(), f".{options.target}".lower()):
            found.append(Bitext((path,), options, named=True))
            continue
        folder, wanted = (path, None) if path.is_dir() else (path.parent, _stem(path) if path.exists() else path.name)
        by_stem: dict[str, dict[str, Path]] = defaultdict(dict)
        for file in sorted(folder.glob("[!.]*")):
            if file.is_file() and wanted in (None, _stem(file)):
                by_stem[_stem(file)].setdefault(inner_suffix(file)[1:], file)
        if not by_stem:
            raise Missing(f"Nothing was found at {source}. Give a folder with train.LANGUAGE files, or a TSV file.")
        if not (bitexts := [bitext for files in by_stem.values() if (bitext := _bitext(files, options))]):
            endings = sorted({ending for files in by_stem.values() for ending in files})
            raise UserError(
                f"{source} has no pair of files for the languages asked for. Give --source and --target two of its"
                f" endings ({', '.join(endings)}), or give a TSV file."
            )
        found += [replace(bitext, named=not path.is_dir()) for bitext in bitexts]
    return list({bitext.files: bitext for bitext in found}.values())  # `train.*` names the same pair twice


def _bitext(files: dict[str, Path], options: ParallelOptions) -> Bitext | None:
    source, target = (files.get((language or "?").lower()) for language in (options.source, options.target))
    if source and target:
        return Bitext((source, target), options)
    if "tsv" in files:
        return Bitext((files["tsv"],), options)
    if (alone := source or target) and Bitext((alone,), options).split:
        other = options.target if source else options.source
        raise UserError(f"{alone} has no other side, ending in .{other}. Add it, or check --source and --target.")
    return None


def _stem(path: Path) -> str:
    return path.name[: path.name.lower().rfind(inner_suffix(path))]


def _line_counts(path: Path) -> tuple[int, int]:
    """All of a file's lines, and those up to its last that isn't blank."""
    total = used = 0
    for total, line in enumerate(read_lines(path), 1):
        used = total if line.strip() else used
    return total, used

"""A text file's lines, as a stream. Only a line feed ends one, so U+2028 or a lone CR never shifts an alignment."""

import re
from collections.abc import Iterator
from pathlib import Path

from paceline.core.errors import UserError
from paceline.data.sources import open_content
from paceline.data.text.decode import SNIFF_BYTES, blocks, sniff

LONGEST_LINE = 2**24
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read_lines(path: Path) -> Iterator[str]:
    def cut(text: str) -> int:
        length = text.rfind("\n") + 1
        if not length and len(text) > LONGEST_LINE:
            raise UserError(f"{path} has a line of over {LONGEST_LINE:,} characters. Put each sentence on its own.")
        return length

    if not path.is_file():
        raise UserError(f"There is no file {path}. Check its path.")
    with open_content(path) as (content, _):
        if (encoding := sniff(content.read(SNIFF_BYTES), path)) is None:
            raise UserError(f"{path} is not a text file. Save it as UTF-8 text.")
        for block in blocks(content, path, *encoding, cut):
            yield from block.text.removesuffix("\n").split("\n")


def tsv_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line that isn't blank.

    A quotation mark is text, except where a spreadsheet has plainly put it there: around a cell that holds doubled
    ones, or around any cell if the first row has them on all.
    """
    always = None
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        cells = line.split("\t")
        if '"' in line:
            quoted = [_QUOTED.fullmatch(cell) for cell in cells]
            always = all(quoted) if always is None else always
            cells = [
                match[1].replace('""', '"') if match and (always or '""' in match[1]) else cell
                for cell, match in zip(cells, quoted, strict=True)
            ]
        always = bool(always)
        yield number, cells

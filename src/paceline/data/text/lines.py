"""A text file's lines, as a stream. Only a line feed ends one, so U+2028 or a lone CR never shifts an alignment."""

from collections.abc import Iterator
from pathlib import Path

from paceline.core.errors import UserError
from paceline.data.sources import open_content
from paceline.data.text.decode import SNIFF_BYTES, blocks, sniff

LONGEST_LINE = 2**24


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

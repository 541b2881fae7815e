"""Finding the traces in files and folders, by their content, and telling which rank each is of."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.core.errors import UserError
from paceline.data.sources import each_file
from paceline.readers.traces import chrome, hip_log, perfetto, rocprofv3
from paceline.readers.traces.events import Event, Facts, chunks
from paceline.readers.traces.text import encoding_of

Reader = Callable[[Path, Facts], Iterator[Event]]

_LOOKED_AT = 2**20
_RANK = re.compile(r"(?:rank|worker)[-_]?(\d+)", re.IGNORECASE)
_OUTPUT = re.compile(r"_?(results|(kernel|memory_copy|(hip|hsa|marker|rccl)_api)_trace)\..*")  # rocprofv3's suffixes


@dataclass(frozen=True)
class Source:
    """One process's trace, which only as CSV takes several files."""

    reader: Reader
    paths: tuple[Path, ...]

    def events(self, facts: Facts) -> Iterator[Event]:
        return itertools.chain.from_iterable(self.reader(path, facts) for path in self.paths)

    def rank(self, facts: Facts, place: int) -> int:
        """What the file says, or else its name, or else its `place` among the sources."""
        named = _RANK.search(self.paths[0].name) or _RANK.fullmatch(self.paths[0].parent.name)
        return facts.rank if facts.rank is not None else int(named[1]) if named else place


def find_sources(names: Sequence[str]) -> list[Source]:
    paths = sorted(
        set(each_file(names)), key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
    )
    readers = {path: reader for path in paths if (reader := reader_for(path))}
    strangers = [name for name in names if Path(name).is_file() and not reader_for(Path(name))]
    if strangers or not readers:
        raise UserError(
            f"{(strangers or names)[0]} is neither a paceline run nor a trace. Give the --out of train or watch, traces"
            " from torch's profiler, rocprof or omnitrace, or the output of a program under AMD_LOG_LEVEL=3."
        )
    tables: dict[Path, list[Path]] = {}
    for path in (path for path, reader in readers.items() if reader is rocprofv3.csv_events):
        tables.setdefault(_stem(path), []).append(path)
    whole = [Source(reader, (path,)) for path, reader in readers.items() if reader is not rocprofv3.csv_events]
    # rocprofv3 may write one process in several formats, and then the first stands for all.
    by_output = {_stem(source.paths[0]): source for source in reversed(whole)}
    sources = [
        source for source in whole if source.reader is chrome.events or by_output[_stem(source.paths[0])] is source
    ]
    return sources + [
        Source(rocprofv3.csv_events, tuple(files)) for stem, files in tables.items() if stem not in by_output
    ]


def reader_for(path: Path) -> Reader | None:
    pieces = chunks(path, Facts(), _LOOKED_AT)
    start = next(pieces)
    text = start.decode(encoding_of(start), "replace")
    if re.match(r'\s*\{\s*"rocprofiler-sdk-tool"', text):
        return rocprofv3.json_events
    if re.match(r'\s*(\{.*"traceEvents"\s*:|\[\s*\{\s*"(ph|name|cat|args)"[^\]]*"(ph|ts)")', text, re.DOTALL):
        return chrome.events
    if re.match(
        r"(?=.*Correlation_Id)(?=.*Start_Timestamp)(?=.*(Function|Kernel_Name|Direction))(?!.*Counter_Name)", text
    ):
        return rocprofv3.csv_events
    if hip_log.LOGGED.search(text):
        return hip_log.events
    if start.startswith(b"\n") and re.search(rb"[\x00-\x08]", start[:512]):
        return perfetto.events
    if "\0" not in text and any(
        re.search(rb":\d:[\w. ]*:\s*\d+\s*: ?[\d,]+ us: ", piece) for piece in itertools.islice(pieces, 16)
    ):
        return hip_log.events
    return None


def _stem(path: Path) -> Path:
    return path.parent / (_OUTPUT.sub("", path.name) or "_")

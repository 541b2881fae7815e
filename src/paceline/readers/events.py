"""One rank's file of events, as arrays."""

from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.core.files import check_format, read_json_lines
from paceline.readers.sites import MALFORMED, Site
from paceline.timing.log import FORMAT


@dataclass
class Events:
    header: dict[str, Any]
    rows: NDArray[np.int64]  # for each: its last step, steps, start, length and time blocked
    samples: NDArray[np.int32]  # for each: its row, site, ticks and peak step
    spans: dict[str, NDArray[np.float64]]  # pairs of a row and microseconds
    gauges: dict[str, NDArray[np.float64]]  # pairs of a row and a value


def read_events(path: Path, sites: dict[Site, int]) -> Events | None:
    """`sites` numbers the stacks of all ranks, and is added to. None if the header is lost."""
    records = read_json_lines(path)
    header = next(records, {})
    if isinstance(header.get("format"), int):
        check_format(path, header["format"], FORMAT)
    if not header.keys() >= {"rank", "world", "began", "origin", "tick_s", "host", "affinity"}:
        return None
    numbers: dict[int, int] = defaultdict(lambda: sites.setdefault(Site(), len(sites)))
    rows, samples, last = array("q"), [array("i") for _ in range(4)], -1
    spans: dict[str, array[float]] = defaultdict(lambda: array("d"))
    gauges: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for record in records:
        with suppress(*MALFORMED):
            if "stack" in record:
                numbers[record["stack"]] = sites.setdefault(Site.of(record), len(sites))
                continue
            step, row, ticks = record["step"], len(rows) // 5, record.get("ticks", ())
            times = array(
                "q", [step, record.get("steps", 1), record["start_us"], record["took_us"], record["blocked_us"]]
            )
            stacks, peaks = map(numbers.__getitem__, record.get("stacks", ())), record.get("peaks", [step] * len(ticks))
            columns = [array("i", column) for column in ([row] * len(ticks), stacks, ticks, peaks)]
            if step <= last or len(set(map(len, columns))) > 1:
                continue
            rows.extend(times)
            last = step
            for whole, column in zip(samples, columns, strict=True):
                whole.extend(column)
            for name, _, length in record["spans"]:
                spans[name].fromlist([row, length])
            for name, value in record.get("gauges", {}).items():
                gauges[name].fromlist([row, value])
    pairs = ({name: np.array(flat).reshape(-1, 2) for name, flat in kind.items()} for kind in (spans, gauges))
    return Events(header, np.array(rows).reshape(-1, 5), np.array(samples, np.int32).T, *pairs)

"""A run's own recording, as events to draw."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from paceline.core.files import read_json_lines
from paceline.readers.sites import MALFORMED, Site
from paceline.readers.traces.events import Event, Facts, Kind

_LANE = "paceline", "steps"


def events(path: Path, facts: Facts) -> Iterator[Event]:
    sites: dict[int, Site] = {}
    for record in read_json_lines(path):
        with suppress(*MALFORMED):
            if "origin" in record:
                facts.rank, facts.world, facts.base_us = record["rank"], record["world"], round(record["origin"] * 1e6)
            elif "stack" in record:
                sites[record["stack"]] = Site.of(record)
            else:
                start, last, count = record["start_us"], record["step"], record.get("steps", 1)
                busiest = sorted(zip(record.get("ticks", []), record.get("stacks", []), strict=True), reverse=True)[:5]
                details = {f"samples in {_described(sites[stack])}": ticks for ticks, stack in reversed(busiest)}
                name = f"step {last}" if count == 1 else f"steps {last - count + 1} to {last}"
                yield Event(Kind.MARK, name, _LANE, start, record["took_us"], 0, details)
                for span, offset, length in record["spans"] if count == 1 else ():
                    yield Event(Kind.OTHER, span, _LANE, start + offset, length)


def _described(site: Site) -> str:
    return f"{site.phase} at {site.frames[0]}" if site.frames else site.phase

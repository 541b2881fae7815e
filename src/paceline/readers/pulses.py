"""Where each rank was when it last gave a sign of life."""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from paceline.core.findings import Frame
from paceline.readers.sites import MALFORMED, Site


@dataclass(frozen=True, kw_only=True)
class Pulse:
    """docs/formats.md explains the fields."""

    rank: int
    host: str
    pid: int
    time: float
    step: int
    stalled_s: float
    quiet_s: float
    still_s: float
    longest_s: float
    latest_s: float
    patient: bool
    usual: bool
    gpu: bool
    site: Site
    traceback: tuple[Frame, ...]
    ended: bool = False
    stopped: bool = False  # by a signal or a debugger, as far as this machine can tell


def read_pulses(folder: Path, live: bool) -> list[Pulse]:
    return [pulse for path in sorted(folder.glob("pulse-*.json")) if (pulse := _read(path, live) or _read(path, live))]


def _read(path: Path, live: bool) -> Pulse | None:
    """None if it is damaged, or is being overwritten at this moment."""
    try:
        record = json.loads(path.read_bytes())
        known = {name: record[name] for name in Pulse.__annotations__ if name in record}
        known["traceback"] = tuple(Frame(*frame) for frame in record["traceback"])
        is_here = live and record["host"] == os.uname().nodename and time.time() - record["time"] > 1
        stopped = is_here and not record.get("ended") and _is_stopped(record["pid"])
        return Pulse(**known, rank=int(path.stem.partition("-")[2]), site=Site.of(record["stack"]), stopped=stopped)
    except (OSError, *MALFORMED):
        return None


def _is_stopped(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{int(pid)}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    return False

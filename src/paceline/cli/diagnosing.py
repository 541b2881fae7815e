"""`watch`, `diagnose` and `report`. They read only files, so they import neither torch nor a run's recipe."""

import glob
import os
import signal
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from paceline.cli.flags import parse, print_json, sources_among
from paceline.core.config import number_range
from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.core.files import write_atomically
from paceline.core.lock import is_locked
from paceline.core.run import Run
from paceline.core.values import updated
from paceline.diagnose.alarm import Alarm
from paceline.diagnose.run import chosen_attempt, examine, say_verdict
from paceline.diagnose.traces.examine import Traces, examine_traces
from paceline.diagnose.traces.tables import tables
from paceline.diagnose.verdict import long_verdict
from paceline.launch.watching import run_command, watched
from paceline.readers.traces.sources import find_sources


@dataclass(frozen=True)
class Watching:
    out: str = "runs/watched"
    """The folder for the recording. Watching into it again adds an attempt."""


@dataclass(frozen=True)
class Diagnosing:
    attempt: int | None = None
    """Which launch of a run to look at; the newest by default."""
    window: str | None = None
    """In traces: only the steps A-B, and the device work that they launched."""
    json: bool = False
    """Print the result as JSON."""


@dataclass(frozen=True)
class Reporting(Diagnosing):
    out: str | None = None
    """The page to write; by default report.html in the run (for traces, here), or comparison.html in a second."""


Flags = TypeVar("Flags", bound=Diagnosing)


def watch_command(arguments: list[str]) -> int:
    usage, split = "watch --out RUN -- COMMAND...", [*arguments, "--"].index("--")
    stray, flags = sources_among(arguments[:split], Watching())
    if not stray:
        about = "Run a script as it is, and record where each rank's time goes. torchrun and srun work too."
        run = Run(updated(Watching(), parse(flags, usage, about, run=Watching())["run"]).out)
    if stray or not (command := arguments[split + 1 :]):
        raise UserError(f"Put the command after two dashes: paceline {usage}")
    with watched(run, command) as attempt:
        with closing(Alarm(lambda: run.attempts()[-1].path)):
            status = run_command(run, attempt, command)
        with suppress(Exception):  # nothing of ours may change how the command ended
            if any(attempt.path.glob("events-*.jsonl")):
                say("")
                say_verdict(run, chosen_attempt(run))
            else:
                say(
                    "paceline recorded nothing. The command has to train with torch, in a Python that keeps PYTHONPATH"
                    " and isn't given -I, -E or -S."
                )
    if status < 0:  # die as it did, so that a shell or a scheduler sees the same
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status


def diagnose_command(arguments: list[str]) -> None:
    about = "Say why a run is slow or stuck: the rank, the line and the gain. PATH is a run, traces or logs."
    names, runs, flags = _subjects("diagnose", about, arguments, Diagnosing(), most=1)
    if not runs:
        traces = _traces(names, flags)
        print_json(traces.as_json()) if flags.json else print(long_verdict(traces.diagnosis, tables(traces)))
        return
    attempt = chosen_attempt(runs[0], flags.attempt)
    diagnosis = examine(attempt, is_locked(runs[0].path)).diagnosis
    if flags.json:
        print_json({"run": names[0], "attempt": int(attempt.path.name)} | diagnosis.as_json())
    else:
        print(long_verdict(diagnosis))


def report_command(arguments: list[str]) -> None:
    about = "Write one HTML page that opens offline, about a run or traces. Given two runs, it compares them."
    names, runs, flags = _subjects("report", about, arguments, Reporting(), most=2)
    from paceline.report.page import page
    from paceline.report.subject import Subject
    from paceline.report.traces import trace_page

    default = Path(names[-1] if runs else "", "comparison.html" if len(runs) == 2 else "report.html")
    out = Path(flags.out or default).expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out is {out}, but must be a file that ends in .html.")
    if runs:
        content = page([Subject.of(run, flags.attempt) for run in runs])
    else:
        content = trace_page(names[0] + f" and {len(names) - 1} more" * (len(names) > 1), _traces(names, flags))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content.encode(errors="replace"))
    print_json({"report": str(out)}) if flags.json else print(out)


def _traces(names: list[str], flags: Diagnosing) -> Traces:
    return examine_traces(find_sources(names), number_range(flags.window, "--window") if flags.window else None)


def _subjects(
    command: str, about: str, arguments: list[str], defaults: Flags, most: int
) -> tuple[list[str], list[Run], Flags]:
    """The paths; the same as runs, unless they are traces; and the flags."""
    names, rest = sources_among(arguments, defaults)
    flags = updated(defaults, parse(rest, f"{command} PATH...", about, run=defaults)["run"])
    runs = [run for run in map(Run, names) if run.is_recorded()]
    if missing := [name for name in names if not Path(name).expanduser().exists() and not glob.has_magic(name)]:
        raise UserError(f"There is nothing at {missing[0]}. Give the --out of a train or watch command, or traces.")
    if not names or len(runs) > most or 0 < len(runs) < len(names):
        raise UserError(f"Give {command} one run, or only traces. To compare two runs: paceline report BEFORE AFTER")
    if (runs and flags.window) or (not runs and flags.attempt is not None):
        raise UserError("--window is for traces, and --attempt for a run. Leave it out.")
    return names, runs, flags

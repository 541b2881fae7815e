"""`watch`, `diagnose` and `report`. They read only files, so they import neither torch nor a run's recipe."""

import os
import signal
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from paceline.cli.flags import parse, print_json, sources_among
from paceline.core.console import say
from paceline.core.errors import UserError
from paceline.core.files import write_atomically
from paceline.core.lock import is_locked
from paceline.core.run import Run
from paceline.core.values import updated
from paceline.diagnose.alarm import Alarm
from paceline.diagnose.run import chosen_attempt, examine, say_verdict
from paceline.diagnose.verdict import long_verdict
from paceline.launch.watching import run_command, watched


@dataclass(frozen=True)
class Watching:
    out: str = "runs/watched"
    """The folder for the recording. Watching into it again adds an attempt."""


@dataclass(frozen=True)
class Diagnosing:
    attempt: int | None = None
    """Which launch of the run to look at; the newest by default."""
    json: bool = False
    """Print the result as JSON."""


@dataclass(frozen=True)
class Reporting(Diagnosing):
    out: str | None = None
    """The page to write; by default report.html in the run, or comparison.html in the second of two."""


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
    about = "Say why a run is slow or stuck: the rank, the line, the share and the gain. It may still be running."
    (run,), flags = _runs("diagnose", about, arguments, Diagnosing(), most=1)
    attempt = chosen_attempt(run, flags.attempt)
    diagnosis = examine(attempt, is_locked(run.path)).diagnosis
    if flags.json:
        print_json({"run": str(run), "attempt": int(attempt.path.name)} | diagnosis.as_json())
    else:
        print(long_verdict(diagnosis))


def report_command(arguments: list[str]) -> None:
    about = "Write one HTML page that opens offline. Given a run before a fix and one after, it compares them."
    runs, flags = _runs("report", about, arguments, Reporting(), most=2)
    from paceline.report.page import page
    from paceline.report.subject import Subject

    out = Path(flags.out or Path(runs[-1].name, "report.html" if len(runs) == 1 else "comparison.html")).expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out is {out}, but must be a file that ends in .html.")
    content = page([Subject.of(run, flags.attempt) for run in runs])
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content.encode(errors="replace"))
    print_json({"report": str(out)}) if flags.json else print(out)


def _runs(command: str, about: str, arguments: list[str], defaults: Flags, most: int) -> tuple[list[Run], Flags]:
    usage = f"{command} RUN" + " [RUN]" * (most - 1)
    names, rest = sources_among(arguments, defaults)
    flags = updated(defaults, parse(rest, usage, about, run=defaults)["run"])
    if not 0 < len(names) <= most:
        raise UserError(f"Name a run: paceline {usage}. To compare two: paceline report BEFORE AFTER")
    return list(map(Run, names)), flags

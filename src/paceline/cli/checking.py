"""`doctor` and `net`."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from paceline.cli.flags import parse, print_json, sources_among
from paceline.core.config import check_range
from paceline.core.console import say, short_bytes
from paceline.core.errors import UserError
from paceline.core.values import updated
from paceline.data.sources import each_file
from paceline.diagnose.verdict import aligned, printable
from paceline.engine.api import on_ranks
from paceline.engine.process import import_torch, share_cores
from paceline.hardware.gpus import gpu_sections, gpu_vendors
from paceline.hardware.host import host_sections
from paceline.hardware.saved import explain
from paceline.hardware.sections import Section
from paceline.launch.ranks import Place, launched_place
from paceline.readers.traces.events import Facts
from paceline.readers.traces.text import lines

_MOST_PAIRS = 12


@dataclass(frozen=True)
class Examining:
    compile: bool = True
    """Try torch.compile, which may take a minute."""
    json: bool = False
    """Print the result as JSON."""


@dataclass(frozen=True)
class Timing:
    procs: int | None = None
    """Ranks to start on this machine: one for each GPU, or 2. Leave it out under torchrun or srun."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """cpu uses gloo, and cuda NCCL or RCCL."""
    max_bytes: int | None = None
    """The largest message: 16 MiB on a CPU, and 256 MiB on GPUs."""
    json: bool = False
    """Print the result as JSON."""

    def __post_init__(self) -> None:
        check_range(self, 2, names="procs")
        check_range(self, 4, names="max_bytes")


def doctor_command(arguments: list[str]) -> None:
    about = (
        "Check this machine, and change nothing. Or explain saved output of nvidia-smi topo -m, rocm-smi --showtopo,"
        " p2pBandwidthLatencyTest and nccl-tests."
    )
    names, rest = sources_among(arguments, Examining())
    flags = updated(Examining(), parse(rest, "doctor [FILE...]", about, doctor=Examining())["doctor"])
    sections = [section for name in names for section in _explained(name)] if names else _this_machine(flags.compile)
    problems = [(section.title, problem) for section in sections for problem in section.problems]
    if flags.json:
        findings = [problem._asdict() | {"section": title} for title, problem in problems]
        print_json({"sections": [{"title": s.title, "facts": s.facts} for s in sections], "findings": findings})
        return
    text = []
    for section in sections:
        text += [section.title, *aligned(list(section.facts.items()))]
        text += [f"  Problem: {problem.claim}\n  Fix: {problem.fix}" for problem in section.problems] + [""]
    print(printable([*text, f"{len(problems) or 'No'} problem{'s' * (len(problems) != 1)} found."]))


def _explained(name: str) -> list[Section]:
    sections = []
    for path in each_file([name]):
        sections += [replace(s, title=f"{path.name}: {s.title}") for s in explain("\n".join(lines(path, Facts())))]
    if not sections:
        raise UserError(
            f"{name} holds no output of nvidia-smi topo -m, rocm-smi --showtopo, p2pBandwidthLatencyTest or nccl-tests."
            " Save one of those to a file, or give no file to check this machine."
        )
    return sections


def _this_machine(try_compiling: bool) -> list[Section]:
    sections = [*host_sections(Path("/")), *gpu_sections(Path("/"))]
    say("Trying torch" + ", and torch.compile (--no-compile skips that)" * try_compiling)
    try:
        import_torch()
    except (ImportError, OSError) as error:
        sections.append(Section("torch"))
        sections[-1].flag("build", f"torch can't be imported: {error}", "Install it again, in a fresh environment.")
        return sections
    from paceline.hardware.build import torch_section

    return [*sections, torch_section(gpu_vendors(Path("/")), try_compiling)]


def net_command(arguments: list[str]) -> int:
    about = "Time and check the collectives and every pair of ranks. It also runs under torchrun and srun."
    flags = updated(Timing(), parse(arguments, "net", about, net=Timing())["net"])
    job, place = functools.partial(_measure, flags), launched_place()
    if place and (flags.procs not in (None, place.world) or place.world == 1):
        raise UserError("Under a launcher, start at least 2 ranks with its own flags, and leave out --procs.")
    result = job(place) if place else on_ranks(job, flags.procs or _default_procs(flags.device))
    if not place or place.rank == 0:
        print_json(result) if flags.json else print(printable(_net_lines(result)))
    return 0 if result["correct"] else 1


def _default_procs(device: str) -> int:
    import_torch()
    import torch

    return 2 if device == "cpu" else max(torch.cuda.device_count(), 2)


def _measure(flags: Timing, place: Place) -> dict[str, Any]:
    import_torch()
    import torch

    from paceline.engine.device import pick_device
    from paceline.hardware.net import measure_net

    share_cores(place)
    device = "cpu" if flags.device == "auto" and torch.cuda.device_count() < place.local_world else flags.device
    return measure_net(place, pick_device(device, place), flags.max_bytes)


def _net_lines(result: dict[str, Any]) -> list[str]:
    def cells(row: dict[str, Any], time: str, *speeds: str) -> list[str]:
        return [f"{row[time]:,.0f}", *(f"{row[key]:.3f}" for key in speeds), "ok" if row["correct"] else "WRONG"]

    collectives = [
        (row["name"], short_bytes(row["bytes"]), *cells(row, "time_us", "algbw_gb_s", "busbw_gb_s"))
        for row in result["collectives"]
    ]
    slowest = sorted(result["pairs"], key=lambda row: row["gb_s"])[:_MOST_PAIRS]
    pairs = [(str(row["from"]), str(row["to"]), *cells(row, "latency_us", "gb_s")) for row in slowest]
    findings = [text for finding in result["findings"] for text in (finding["claim"], f"Fix: {finding['fix']}")]
    wrong = "Some results were WRONG, so don't train here. Check the IOMMU, ACS and the links."
    return [
        f"{result['world']} ranks on {len(set(result['hosts']))} node(s), over {result['backend']}.",
        *aligned([("collective", "size", "time, us", "algbw, GB/s", "busbw, GB/s", "result"), *collectives], ">"),
        *(f"This torch's {result['backend']} has no {name}." for name in result["unsupported"]),
        "\nPairs, the slowest first:",
        *aligned([("from", "to", "latency, us", "GB/s", "result"), *pairs], ">"),
        "",
        *(findings or ["No link is far slower than the others."]),
        *[wrong] * (not result["correct"]),
    ]

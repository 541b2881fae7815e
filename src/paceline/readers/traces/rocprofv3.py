"""rocprofv3's JSON and CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.readers.traces.events import Event, Facts, Kind, chunks, device_kind
from paceline.readers.traces.json_arrays import JsonArrays
from paceline.readers.traces.text import lines

_FIRST_KEYS = "size|kind|kernel_id|correlation_id|code_object_id|dispatch_info|bytes"
_ARRAYS = {b"hip_api": Kind.CALL, b"hsa_api": Kind.OTHER, b"rccl_api": Kind.OPERATOR, b"marker_api": Kind.MARK}
_ARRAYS |= {b"memory_copy": Kind.COPY, b"kernel_dispatch": Kind.COMPUTE}


def json_events(path: Path, facts: Facts) -> Iterator[Event]:
    kernels, operations = _names(path)
    arrays = JsonArrays(chunks(path, facts), facts, _FIRST_KEYS)
    while found := arrays.seek(rb'"(%b)"\s*:\s*\[' % b"|".join(_ARRAYS)):
        for record in (record for batch in arrays.batches(dict) for record in batch if "start_timestamp" in record):
            try:
                yield _event(_ARRAYS[found[1]], record, kernels, operations)
            except (KeyError, TypeError):
                facts.damaged += 1


def _names(path: Path) -> tuple[dict[int, str], dict[tuple[int, int], str]]:
    """A pass of its own, which ends early since they come before the records."""
    arrays, tables = JsonArrays(chunks(path, Facts()), Facts(), _FIRST_KEYS), dict[bytes, list[Any]]()
    while len(tables) < 2 and (found := arrays.seek(rb'"(kernel_symbols|buffer_records)"\s*:\s*\[')):
        tables[found[1]] = [item for batch in arrays.batches(dict) for item in batch]
    kernels = {
        symbol.get("kernel_id"): symbol.get("formatted_kernel_name") for symbol in tables.get(b"kernel_symbols", [])
    }
    kinds = (kind.get("operations", []) for kind in tables.get(b"buffer_records", []))
    return kernels, {(kind, number): name for kind, names in enumerate(kinds) for number, name in enumerate(names)}


def _event(kind: Kind, record: dict[str, Any], kernels: dict[int, str], operations: dict[Any, str]) -> Event:
    name = operations.get((record.get("kind"), record.get("operation")), "unnamed")
    lane = "host", record.get("thread_id")
    if kind == Kind.COMPUTE:
        dispatch = record["dispatch_info"]
        name = kernels.get(dispatch["kernel_id"]) or f"kernel {dispatch['kernel_id']}"
        kind, lane = device_kind(name), (f"agent {dispatch['agent_id']['handle']}", dispatch["queue_id"]["handle"])
    elif kind == Kind.COPY:
        lane = "copies", name
    start, end = record["start_timestamp"], record["end_timestamp"]
    return Event(
        kind, name, lane, start / 1000, (end - start) / 1000, record.get("correlation_id", {}).get("internal", 0)
    )


def csv_events(path: Path, facts: Facts) -> Iterator[Event]:
    rows = lines(path, facts)
    names = next(csv.reader([next(rows)]))
    for line in rows:
        try:
            row = dict(zip(names, next(csv.reader([line])), strict=True))  # alone, so that a lost quote costs one row
            start, end, link = (int(row[key]) for key in ("Start_Timestamp", "End_Timestamp", "Correlation_Id"))
            if name := row.get("Kernel_Name"):
                kind, lane = device_kind(name), (f"agent {row['Agent_Id']}", row["Queue_Id"])
            elif name := row.get("Direction"):
                kind, lane = Kind.COPY, ("copies", name)
            else:
                name, lane, domain = row["Function"], ("host", row["Thread_Id"]), row["Domain"]
                kind = Kind.CALL if domain.startswith("HIP") else Kind.MARK if "MARKER" in domain else Kind.OTHER
        except (KeyError, ValueError, csv.Error):
            facts.damaged += 1
        else:
            yield Event(kind, name, lane, start / 1000, (end - start) / 1000, link)

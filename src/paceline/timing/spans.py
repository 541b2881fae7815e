"""Named spans of one thread's time, collected step by step.

A step's record runs from the end of the step before it, so the records tile the run, and whatever lies
outside every span shows as the difference. These are host times: nothing here waits for a device.
"""

import time
from typing import Any

FORMAT = 1


class Spans:
    """Use as `with spans("forward"): ...`. Spans don't nest."""

    def __init__(self) -> None:
        self.header = {"format": FORMAT, "origin_ns": time.time_ns()}
        self._origin = self._step_began = self._began = time.perf_counter_ns()
        self._name = ""
        self._spans: list[tuple[str, int, int]] = []
        self._records: list[dict[str, Any]] = []

    def __call__(self, name: str) -> "Spans":
        self._name = name
        return self

    def __enter__(self) -> None:
        self._began = time.perf_counter_ns()

    def __exit__(self, *_: object) -> None:
        took = time.perf_counter_ns() - self._began
        self._spans.append((self._name, (self._began - self._step_began) // 1000, took // 1000))

    def begin(self) -> None:
        """Start the first step's record here, after the set-up."""
        self._step_began = time.perf_counter_ns()

    def end_step(self, step: int) -> None:
        now = time.perf_counter_ns()
        start, took = self._step_began - self._origin, now - self._step_began
        self._records.append({"step": step, "start_us": start // 1000, "took_us": took // 1000, "spans": self._spans})
        self._step_began, self._spans = now, []

    def take(self) -> list[dict[str, Any]]:
        """The records of the steps that have ended since the last call."""
        records, self._records = self._records, []
        return records

"""A rank's sign of life: a small file, overwritten twice a second, that says where the rank is and since when."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import time
from pathlib import Path
from typing import Any

from .log import FIRST_STEPS, FORMAT, described, line
from .rows import Row
from .stacks import Call, Stack, line_at

_MOST_FRAMES, _MOST_SEEN = 40, 10_000
_SLOW_BY_NATURE = r"sampl(e|ing)|generat|predict|infer|(^|_)test($|_)|sav(e|ing)|checkpoint|upload|export"


class Pulse:
    def __init__(self, path: Path) -> None:
        self._file, self._length = path.open("wb", buffering=0), 0
        self._last: dict[str, Any] = {"format": FORMAT, "pid": os.getpid(), "host": os.uname().nodename}
        self._stack, self._layer = Stack("other", "", "", False, ()), 0
        self._moved_at = self._active_at = time.monotonic()
        self._seen: set[Stack] = set()
        self._steps = self._longest_us = self._latest_us = 0

    def sampled(self, stack: Stack, layer: int) -> None:
        if stack != self._stack:
            self._stack, self._moved_at = stack, time.monotonic()
        if layer != self._layer or stack.phase == "compile":  # a model that runs is progress, even between steps
            self._layer, self._active_at = layer, time.monotonic()

    def stepped(self, rows: list[Row]) -> None:
        for row in rows:
            self._steps += 1
            if self._steps > FIRST_STEPS:
                self._longest_us = max(self._longest_us, row.took_us)
            if len(self._seen) < _MOST_SEEN:
                self._seen.update(list(row.ticks))
        if rows:
            self._latest_us = min(row.took_us for row in rows)

    def beat(self, step: int, stalled: float, calls: list[Call], gpu: bool) -> None:
        now, stack = time.monotonic(), self._stack
        self._write(
            time=time.time(),
            step=step,
            stalled_s=stalled,
            quiet_s=min(stalled, now - self._active_at),
            still_s=min(stalled, now - self._moved_at),
            longest_s=self._longest_us / 1e6,
            latest_s=self._latest_us / 1e6,
            patient=not self._steps or (stalled > 1 and _is_slow_by_nature(stack)),
            usual=stack in self._seen,
            gpu=gpu,
            stack=described(stack),
            traceback=[[code.co_filename, line_at(code, at), code.co_name] for code, at, _ in calls[:_MOST_FRAMES]],
        )

    def close(self) -> None:
        """The rest stays as it was, to show where a job hung that a timeout has since ended."""
        self._write(ended=True)
        self._file.close()

    def _write(self, **values: Any) -> None:
        self._last.update(values)
        # In place and never shorter: a rename would load a cluster's metadata servers.
        self._length = os.pwrite(self._file.fileno(), line(self._last).ljust(self._length), 0)


def _is_slow_by_nature(stack: Stack) -> bool:
    if stack.task or stack.phase in ("compile", "save"):
        return True
    outside = stack.frames if stack.phase != "input" else ()
    return any(re.search(_SLOW_BY_NATURE, name) or number in _no_grad_lines(file) for file, number, name in outside)


@functools.lru_cache(maxsize=64)
def _no_grad_lines(file: str) -> frozenset[int]:
    """Where a file turns gradients off, which is how an evaluation without a name of its own looks."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.With, ast.FunctionDef)):
            heads: list[Any] = node.items if isinstance(node, ast.With) else node.decorator_list
            if any(re.search("no_grad|inference_mode", ast.dump(head)) for head in heads):
                lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
    return frozenset(lines)

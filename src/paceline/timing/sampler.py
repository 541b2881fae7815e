"""A thread that looks at another thread's stack about 60 times a second.

Ticks lie on a jittered grid, so they don't fall in step with a loop. C code that holds the GIL keeps the sampler out
until it returns. The stack is then still on that line, and gets every tick that has passed.
"""

from __future__ import annotations

import gc
import itertools
import random
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from .stacks import Stack, StackReader, outwards

TICK_SECONDS = 0.016
_LATE_SECONDS = 0.012  # Python code gives up the GIL after 5 ms


class Sampler:
    """Samples the thread that makes it, or the one that `thread` is later set to."""

    def __init__(self, sampled: Callable[[Stack, int], None], span: Callable[[], str] = str) -> None:
        self.thread = threading.get_ident()
        self.reader = StackReader()
        self._sampled, self._span, self._stopped = sampled, span, False
        self._thread = threading.Thread(target=self._run, name="paceline-sampler", daemon=True)

    def start(self) -> None:
        gc.callbacks.append(_collecting)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._thread.join(1)
        if _collecting in gc.callbacks:
            gc.callbacks.remove(_collecting)

    def _run(self) -> None:
        jitter, due = random.Random().random, time.perf_counter()
        while not self._stopped:
            due += TICK_SECONDS * (0.5 + jitter())
            time.sleep(max(due - time.perf_counter(), 0))
            late = time.perf_counter() - due
            missed = int(max(late, 0) / TICK_SECONDS)
            due += missed * TICK_SECONDS
            try:
                self._sample(1 + missed, late > _LATE_SECONDS)
            except Exception:  # no sample is worth a word in the script's output
                continue

    def _sample(self, ticks: int, late: bool) -> None:
        frames = current_frames()
        if (frame := frames.get(self.thread)) is None:
            return
        stack = self.reader.read(outwards(frame), self._span(), late)
        if stack.phase == "backward" and not stack.inside and (hook := _autograd_frame(frames)):
            stack = self.reader.read(itertools.chain(outwards(hook), outwards(frame)), self._span(), late)
        self._sampled(stack, ticks)


def current_frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # a collection inside that call can deadlock older Pythons
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _autograd_frame(frames: dict[int, FrameType]) -> FrameType | None:
    """On a GPU, backward runs hooks and custom functions on a thread that Python didn't start."""
    pythons = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    return next((frame for thread, frame in frames.items() if thread not in pythons), None)


def _collecting(phase: str, details: dict[str, int]) -> None:
    """A collection holds the GIL and ends by calling this, so this is the frame in which the sampler finds it."""

"""What does recording add to a step of about 50 ms, in the engine and under `watch`?

Separate runs differ by more than 1% on their own. So one process alternates short stretches with and without the
recording, and each pair gives a ratio. Without, the threads are gone and torch's functions are its own again.

usage: recording_overhead.py [THREADS]
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

from paceline.engine.process import keep_freed_memory
from paceline.timing.hooks import Hooks
from paceline.timing.recorder import Recorder
from paceline.timing.spans import Spans

PAIRS, STEPS = 40, 11  # a stretch is long enough for one write


@contextmanager
def engine(folder):
    with closing(Recorder(folder, spans := Spans(), 0, 1)):
        yield spans


@contextmanager
def watch(folder):
    backward, hooks = torch.autograd.backward, Hooks(torch, folder, time.time())
    yield None
    hooks.close()
    torch.autograd.backward = backward
    _global_optimizer_post_hooks.clear()


def main(threads):
    torch.set_num_threads(threads)
    keep_freed_memory("cpu")
    layer = nn.TransformerEncoderLayer(128, 4, 256, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4)
    optimizer = torch.optim.AdamW(model.parameters())

    def stretch(inputs, spans=None):
        span, ends = spans or (lambda name: nullcontext()), []
        for step in range(STEPS + 1):  # the first starts the recording
            with span("forward"):
                loss = model(inputs).square().mean()
            with span("backward"):
                loss.backward()
            with span("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
            if spans:
                spans.end_step(step + 1)
            ends.append(time.perf_counter())
        return (ends[-1] - ends[0]) / STEPS

    inputs = torch.randn(8, 64, 128)
    for _ in range(3):
        inputs = torch.randn(round(len(inputs) * 0.05 / stretch(inputs)), 64, 128)
    for recording in (engine, watch):
        pairs = []
        for _ in range(PAIRS):
            with tempfile.TemporaryDirectory() as folder:
                bare = stretch(inputs)
                with recording(Path(folder)) as spans:
                    pairs.append((bare, stretch(inputs, spans)))
        added = [recorded / bare - 1 for bare, recorded in pairs]
        print(
            f"{recording.__name__}, {threads} threads, steps of {1000 * statistics.median(p[0] for p in pairs):.0f} ms:"
            f" median {statistics.median(added):+.2%}, mean {statistics.fmean(added):+.2%}"
            f" ± {statistics.stdev(added) / PAIRS**0.5:.2%}"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else torch.get_num_threads())

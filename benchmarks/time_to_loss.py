"""How much sooner does `char-small` reach the loss of a plain loop with nanoGPT's CPU recipe?

Both are whole processes on raw text, and paceline's cache starts empty each time. On the first text, it is also given
a little less time than the plain loop took.

usage: time_to_loss.py TEXT...

A TEXT is a file, which may be gzipped, or stdlib for the first 2 MB of Python's standard library.
"""

import gzip
import os
import sys
import tempfile
from pathlib import Path

from measure import PACELINE, measure, step_seconds


def char_small(text, *flags):
    """The whole process, its loss, and the time of a step."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["train", "gpt", "--preset", "char-small", "--data", text, "--out", f"{folder}/run", "--json"]
        ours = measure([*PACELINE, *command, *flags], XDG_CACHE_HOME=folder, TORCHINDUCTOR_CACHE_DIR=folder)
        return ours, ours.result["validations"][-1]["loss"], step_seconds(f"{folder}/run", 3)


def as_plain_file(name, folder):
    if name == "stdlib":
        content = b"".join(file.read_bytes() for file in sorted(Path(os.__file__).parent.glob("*.py")))[: 2 * 10**6]
    else:
        content = (gzip.open if name.endswith(".gz") else open)(name, "rb").read()
    (file := Path(folder, Path(name).stem)).write_text(content.decode(errors="ignore"))
    return file


def main(texts):
    for text in texts:
        peer = measure([sys.executable, Path(__file__).with_name("plain_gpt.py"), text])
        size = f"{peer.result['parameters']:,} parameters"
        print(f"{Path(text).name}: plain loop {peer.seconds:.1f} s, loss {peer.result['loss']:.4f}, {size}")
        for seed in range(3):
            ours, loss, each = char_small(text, "--seed", seed)
            verdict = (
                f"{peer.seconds / ours.seconds:.1f}x sooner" if loss <= peer.result["loss"] else "loss NOT reached"
            )
            print(
                f"  seed {seed}: {ours.seconds:.1f} s in {ours.result['choices']['precision']['value']},"
                f" loss {loss:.4f}, {ours.result['parameters']:,} parameters: {verdict}",
                flush=True,
            )
        if text == texts[0]:
            steps = ours.result["steps"] + int(0.8 * (peer.seconds - ours.seconds) / each)
            ours, loss, _ = char_small(text, "--steps", steps, "--eval-every", 0)
            print(f"  {steps} steps: loss {loss:.4f} in {ours.seconds / peer.seconds:.2f} of its time", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main([as_plain_file(name, scratch) for name in sys.argv[1:]])

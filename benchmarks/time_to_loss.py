"""How much sooner does `char-small` reach the loss of a plain loop with nanoGPT's CPU recipe?

Both are whole processes on raw text, and paceline's cache starts empty each time.

usage: time_to_loss.py TEXT_FILE
"""

import sys
import tempfile
from pathlib import Path

from measure import PACELINE, measure


def main(text):
    peer = measure([sys.executable, Path(__file__).with_name("plain_gpt.py"), text])
    print(f"plain loop: {peer.seconds:.1f} s, loss {peer.result['loss']:.4f}, {peer.result['parameters']:,} parameters")
    for flags in ([], ["--seed", "1"], ["--seed", "2"], ["--precision", "fp32"]):
        with tempfile.TemporaryDirectory() as folder:
            command = ["train", "gpt", "--preset", "char-small", "--data", text, "--out", f"{folder}/run", "--json"]
            ours = measure([*PACELINE, *command, *flags], XDG_CACHE_HOME=folder, TORCHINDUCTOR_CACHE_DIR=folder)
        loss = ours.result["validations"][-1]["loss"]
        verdict = f"{peer.seconds / ours.seconds:.1f}x sooner" if loss <= peer.result["loss"] else "loss NOT reached"
        print(
            f"{' '.join(['paceline', *flags])}: {ours.seconds:.1f} s in {ours.result['choices']['precision']['value']},"
            f" loss {loss:.4f}, {ours.result['parameters']:,} parameters: {verdict}"
        )


if __name__ == "__main__":
    main(sys.argv[1])

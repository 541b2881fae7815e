"""One model of each recipe against the usual trainer for it: the same size, samples, optimizer and precision.

"End to end" is the whole process, from raw data to a saved model. "Steady" leaves out all up to the third step.

usage: against_trainers.py DATA [RECIPE...]

DATA holds text/shakespeare.txt, multi30k/ and images/cifar10_test.tar.gz
"""

import gzip
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from measure import PACELINE, measure, step_seconds

IMAGES = "--preset small --valid-share 0 --preview-every 0"
OURS = {
    "gpt": "--block gpt2 --tokenizer gpt2 --context 128 --batch-size 8 --steps 20 --valid-share 0 --lr 5e-5",
    "translate": "--preset small --source en --target de --decoder-layers 3 --epochs 1 --label-smoothing 0",
    "diffusion": f"{IMAGES} --steps 80 --lr 1e-4",
    "mae": f"{IMAGES} --steps 100 --crop-area 0.2 --lr 5e-5",
    "sign": "--preset small --stage 1 --pool 1 --batch-size 4 --steps 12",
}
SKIP = 3


def raw_data(name, data):
    sides = {
        side: gzip.decompress((data / f"multi30k/train.{side}.gz").read_bytes()).splitlines() for side in ("en", "de")
    }
    Path("data").mkdir()
    if name == "translate":
        for side, lines in sides.items():
            Path(f"data/train.{side}").write_bytes(b"\n".join(lines[:6400]))
    elif name == "sign":  # what a step costs doesn't depend on the features' values
        chance, rows = np.random.default_rng(0), ["text\tpose"]
        for number, line in enumerate(sides["en"][:48]):
            np.save(f"data/{number}.npy", chance.normal(size=(chance.integers(20, 80), 64)).astype("f4"))
            rows.append(f"{line.decode()}\t{number}.npy")
        Path("data/train.tsv").write_text("\n".join(rows))
    elif name != "gpt":
        with tarfile.open(data / "images/cifar10_test.tar.gz") as archive:
            for number, member in enumerate(member for member in archive if member.isfile()):
                Path(f"data/{number}.jpg").write_bytes(archive.extractfile(member).read())
    return data / "text/shakespeare.txt" if name == "gpt" else "data"


def main(data, *names):
    script, data = Path(__file__).absolute().with_name("peer_trainers.py"), Path(data).absolute()
    for name in names or OURS:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            raw = raw_data(name, data)
            peer = measure([sys.executable, script, name, raw], parse=lambda out: json.loads(out.splitlines()[-1]))
            flags = [*OURS[name].split(), "--optimizer", "adamw", "--precision", "fp32", "--json"]
            ours = measure([*PACELINE, "train", name, "--data", raw, "--out", "run", *flags])
            ends = peer.result["ends"]
            theirs = (ends[-1] - ends[SKIP - 1]) / (len(ends) - SKIP) * len(ends)
            steady = theirs / (step_seconds("run", SKIP) * ours.result["steps"])
        print(
            f"{name}: {ours.seconds:.1f} s and {ours.peak_mb:.0f} MB against {peer.seconds:.1f} s"
            f" and {peer.peak_mb:.0f} MB: {peer.seconds / ours.seconds:.2f}x end to end, {steady:.2f}x steady"
            f" ({ours.result['parameters']:,} parameters against {peer.result['parameters']:,})",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

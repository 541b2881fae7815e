"""Turns two public sign-language data sets into the table of text and .npy files that `paceline train sign` reads.

    python examples/convert_signs.py auslan auslan_hq.tar.gz auslan
    python examples/convert_signs.py boston boston104/ boston

auslan: Mohammed Waleed Kadous's high-quality Auslan signs (UCI Machine Learning Repository). One signer made 95
signs three times on each of nine days, in instrumented gloves. The ninth day is held out.

boston: RWTH-BOSTON-104 (Boston University; positions by D. Rybach, J. Forster and P. Dreuw; word segments by
Udacity). The positions of both hands and the nose, for 201 sentences of ASL. The published test set is held out.
"""

import csv
import re
import sys
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np


def auslan(archive):
    with tarfile.open(archive) as files:
        for member in files:
            if match := re.fullmatch(r"tctodd/tctodd(\d)/(.+)-(\d)\.tsd", member.name):
                day, sign, take = match.groups()
                sign = "his_hers" if sign == "her" else sign  # the first day's name for it
                frames = np.loadtxt(files.extractfile(member))
                yield "valid" if day == "9" else "train", f"{sign}-{day}-{take}", sign.replace("_", " ").strip(), frames


def boston(folder):
    def rows(name):
        with Path(folder, name).open(newline="") as file:
            return list(csv.DictReader(file))

    videos = defaultdict(list)
    for row in sorted(rows("hands_condensed.csv"), key=lambda row: int(row["frame"])):
        hands = [int(row[f"{hand}-{axis}"]) - int(row[f"nose-{axis}"]) for hand in ("left", "right") for axis in "xy"]
        videos[row["video"]].append(hands)
    for split, name in (("train", "train_words.csv"), ("valid", "test_words.csv")):
        sentences = defaultdict(list)
        for row in sorted(rows(name), key=lambda row: int(row["startframe"])):
            sentences[row["video"]].append(row["word"].lower())
        for video, words in sentences.items():
            places = np.array(videos[video], float)
            yield split, video, " ".join(words), np.hstack([places, np.gradient(places, axis=0)])


def main(kind, source, out):
    Path(out, "clips").mkdir(parents=True, exist_ok=True)
    tables = defaultdict(lambda: ["clip\ttext\thands"])
    for split, name, text, frames in {"auslan": auslan, "boston": boston}[kind](source):
        np.save(Path(out, "clips", f"{name}.npy"), frames.astype(np.float32))
        tables[split].append(f"{name}\t{text}\tclips/{name}.npy")
    for split, lines in tables.items():
        Path(out, f"{split}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")
        print(f"{split}: {len(lines) - 1} clips")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])

"""`prepare parallel` at WMT's size: time and peak memory, against the tokenizers library encoding the same lines.

The pairs are those of one line-aligned corpus, repeated. The peer is timed on a twentieth of them, in memory.

usage: prepare_parallel.py SOURCE_FILE TARGET_FILE [PAIRS ...]
"""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from measure import PACELINE, measure

from paceline.data.text.lines import read_lines


def bare_seconds(folder, pairs):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/out/tokenizer.json")
    sides = [list(itertools.islice(read_lines(Path(folder, f"train.{side}")), pairs // 20)) for side in "ab"]
    began = time.perf_counter()
    for lines in sides:
        for start in range(0, len(lines), 2000):
            for encoding in tokenizer.encode_batch_fast(lines[start : start + 2000]):
                encoding.ids  # noqa: B018
    return 20 * (time.perf_counter() - began)


def main(source, target, *sizes):
    for pairs in list(map(int, sizes)) or [450_000, 4_500_000]:
        with tempfile.TemporaryDirectory() as folder:
            for side, path in (("a", source), ("b", target)):
                with Path(folder, f"train.{side}").open("w", encoding="utf-8") as file:
                    file.writelines(
                        f"{line}\n" for line in itertools.islice(itertools.cycle(read_lines(Path(path))), pairs)
                    )
            megabytes = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
            ours = measure(
                [*PACELINE, "prepare", "parallel", folder, "--source=a", "--target=b", f"--out={folder}/out", "--json"]
            )
            peer = measure([sys.executable, __file__, "bare", folder, pairs]).result
        speed = f"{ours.seconds:.0f} s, {peer / ours.seconds:.2f}x"
        print(f"{pairs:,} pairs, {megabytes:.0f} MB: {speed}; peak {ours.peak_mb:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1] == "bare":
        print(json.dumps(bare_seconds(sys.argv[2], int(sys.argv[3]))))
    else:
        main(*sys.argv[1:])

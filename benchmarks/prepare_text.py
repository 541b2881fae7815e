"""`prepare text` with GPT-2's BPE against bare tiktoken on as many threads: speed, memory and equal tokens.

The text is the source of Python's standard library, repeated. Both sides are whole processes.

usage: prepare_text.py [MEGABYTES ...]
"""

import hashlib
import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from measure import PACELINE, measure


def write_text(path, size, line_breaks):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(source.read_text(encoding="utf-8") for source in sources)
    data = (text if line_breaks else text.replace("\n", " ")).encode("ascii", "ignore")
    with path.open("wb") as file:
        while size > 0:
            size -= file.write(data[:size])


def bare_tiktoken(source, vocabulary, out):
    """What a user would write by hand: a megabyte for each thread at a time, cut between words."""
    import numpy as np
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = [byte for byte in range(256) if byte not in printable]
    to_byte = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    words = json.loads(Path(vocabulary).read_bytes())["model"]["vocab"]
    ranks = {bytes(map(to_byte.get, word)): rank for word, rank in words.items() if rank < 50256}
    encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    threads, rest, last_word_end = os.cpu_count(), "", re.compile(r"(?s:.*)\w(?= )")
    with Path(source).open(encoding="utf-8") as file, Path(out).open("wb") as tokens:
        while True:
            chunks = []
            while len(chunks) < 2 * threads and (text := file.read(2**20)):
                text = rest + text
                cut = last_word_end.match(text).end()
                chunks.append(text[:cut])
                rest = text[cut:]
            for ids in encoding.encode_ordinary_batch(chunks or [rest], num_threads=threads):
                tokens.write(np.array(ids, np.uint16).tobytes())
            if not chunks:
                break
    print("{}")


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def compare(megabytes, line_breaks):
    with tempfile.TemporaryDirectory() as name:
        source, out, theirs = Path(name, "text.txt"), Path(name, "prepared"), Path(name, "bare.bin")
        write_text(source, megabytes * 10**6, line_breaks)
        pairs = []
        for _ in range(3 if megabytes <= 100 else 1):
            shutil.rmtree(out, ignore_errors=True)
            ours = measure([*PACELINE, "prepare", "text", source, "--tokenizer", "gpt2", "--out", out, "--json"])
            pairs.append((ours, measure([sys.executable, __file__, "bare", source, out / "tokenizer.json", theirs])))
        ours, peer = sorted(pairs, key=lambda pair: pair[1].seconds / pair[0].seconds)[len(pairs) // 2]
        print(
            f"{megabytes} MB{'' if line_breaks else ' on one line'}: {megabytes / ours.seconds:.1f} MB/s against"
            f" {megabytes / peer.seconds:.1f}, {peer.seconds / ours.seconds:.2f}x;"
            f" peak {max(pair[0].peak_mb for pair in pairs):.0f} MB against {peer.peak_mb:.0f};"
            f" tokens {'identical' if digest(out / 'tokens.bin') == digest(theirs) else 'DIFFER'}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["bare"]:
        bare_tiktoken(*sys.argv[2:])
    else:
        sizes = list(map(int, sys.argv[1:])) or [100, 1000]
        for size in sizes:
            compare(size, line_breaks=True)
        compare(sizes[0], line_breaks=False)

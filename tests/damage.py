"""Seeded damage to files, for testing that a reader gives a result or one message, and never a traceback."""

import json
import random
import re
from pathlib import Path

_VALUES = [None, True, -1, 0, 2**31, 10**12, 10**400, 1e308, 0.5, float("nan"), "", "\ud800", [], {}, [[]], {"a": 1}]
_INSERTS = [b"[" * 5000, b"\r", b"\n", b'"', b"\0" * 9, b"\xff"]
_NUMBERS = [b"0", b"-1", b"9" * 30, b"9" * 5000, b"1e999", b",", b"0.00", b""]


def damaging(paths, rounds):
    """Yields each path in turn while it is damaged, `rounds` times over."""
    generator = random.Random(0)
    for path in list(map(Path, paths)) * rounds:
        sound = path.read_bytes()
        change = _with_odd_value if ".json" in path.suffix and generator.random() < 0.7 else _with_odd_bytes
        path.write_bytes(change(sound, generator))
        yield path
        path.write_bytes(sound)


def _with_odd_bytes(content, generator):
    at = generator.randrange(min(len(content), generator.choice([600, 10**9])))
    before, after = content[:at], content[at:]
    return before + generator.choice(
        [
            bytes([after[0] ^ 1 << generator.randrange(8)]) + after[1:],
            b"",
            after[generator.randrange(60) :],
            generator.choice(_INSERTS) + after,
            re.sub(rb"\d+", generator.choice(_NUMBERS), after, count=1),
        ]
    )


def _with_odd_value(content, generator):
    lines = content.splitlines() if content.count(b"\n{") else [content]
    number = generator.choice([0, generator.randrange(len(lines))])
    value = json.loads(lines[number])
    holder, key = generator.choice(list(_places(value)))
    if generator.random() < 0.2:
        del holder[key]
    else:
        holder[key] = generator.choice(_VALUES)
    lines[number] = json.dumps(value).encode()
    return b"\n".join(lines)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])

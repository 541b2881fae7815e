"""How the scripts with planted faults time themselves, with no help from paceline."""

import json
import os
import sys
import time

FAULT = sys.argv[1] if len(sys.argv) > 1 else "none"
_ends = []


def tick():
    """Call it once in each step."""
    _ends.append(time.perf_counter())


def report(rank=None):
    if int(os.environ.get("RANK", 0) if rank is None else rank) == 0:
        print(f"\n{json.dumps({'step_seconds': (_ends[-1] - _ends[2]) / (len(_ends) - 3)})}")

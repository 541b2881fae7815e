"""How much sooner than HolisticTraceAnalysis does `diagnose` give a trace's breakdown, and how does it scale?

Both are whole processes, and the best of three. HTA needs a Python of its own, with pandas<3.
The large traces are the last folder's, with its events repeated at later times.

usage: read_traces.py HTA_PYTHON FOLDER...
"""

import sys
import tempfile
from pathlib import Path

from measure import PACELINE, measure

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
print(analysis.get_temporal_breakdown(visualize=False))
"""
REPEAT = """
import gzip, json, re, sys
events = json.load(gzip.open(sys.argv[1]))["traceEvents"]
first = min(event["ts"] for event in events if event["ph"] == "X")
for event in events:  # the round's number goes in front of each time and each link
    event["ts"] = f"~~{max(round(event['ts'] - first), 0):09d}"
    if "correlation" in event.get("args", {}):
        event["args"]["correlation"] = f"~~{event['args']['correlation'] % 10**7:07d}"
text = re.sub(r'"~~(\\d+)"', r"~~\\1", json.dumps(events)[1:-1])
with open(sys.argv[2], "w") as file:
    file.write('{"traceEvents": [{}')
    for round in range(1, int(float(sys.argv[3]) / len(text)) + 2):
        file.write("," + text.replace("~~", str(round)))
    print(file.write("]}"))
"""


def best(command, **options):
    return min(measure(command, **options) for _ in range(3))


def main(hta, folders):
    for folder in folders:
        peer, ours = best([hta, "-c", HTA, folder], parse=len), best([*PACELINE, "diagnose", folder, "--json"])
        print(
            f"{folder.name}: HTA {peer.seconds:.2f} s in {peer.peak_mb:.0f} MB,"
            f" paceline {ours.seconds:.2f} s in {ours.peak_mb:.0f} MB: {peer.seconds / ours.seconds:.1f}x",
            flush=True,
        )
    with tempfile.TemporaryDirectory() as scratch:
        for size in (0.5e9, 2e9):
            measure(
                [sys.executable, "-c", REPEAT, next(folders[-1].glob("*.gz")), path := Path(scratch, "trace"), size]
            )
            ours, size = measure([*PACELINE, "diagnose", path, "--json"]), path.stat().st_size / 1e9
            print(f"{size:.2f} GB: {ours.seconds:.1f} s ({ours.seconds / size:.1f} s a GB) in {ours.peak_mb:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1], list(map(Path, sys.argv[2:])))

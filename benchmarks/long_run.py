"""Do memory and open files stay flat over a long run of a tiny model, with saves, validations and previews on?

usage: long_run.py [STEPS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import PACELINE


def main(steps=100_000):
    recipe, readings = f"{Path(__file__).parent.parent / 'tests/toys.py'}:Drawing", {}
    with tempfile.TemporaryDirectory() as out:
        flags = f"--steps {steps} --save-every 200 --eval-every 500 --preview-every 500 --workers 0".split()
        with subprocess.Popen([*PACELINE, "train", recipe, "--out", out, *flags], stderr=subprocess.DEVNULL) as job:
            while job.poll() is None:
                step = max((int(folder.name[5:]) for folder in Path(out).glob("checkpoints/step-*")), default=0)
                status = Path(f"/proc/{job.pid}/status").read_text()
                if 0 < step < steps:
                    resident = int(status.partition("VmRSS:")[2].split()[0]) * 1024
                    files = len(list(Path(f"/proc/{job.pid}/fd").iterdir()))
                    readings.setdefault(step * 10 // steps, []).append((resident, files))
                time.sleep(0.25)
    for tenth, values in readings.items():
        resident, files = (sorted(column)[len(column) // 2] for column in zip(*values, strict=True))
        print(f"from step {tenth * steps // 10:>7,}: {resident / 1e6:.1f} MB, {files} open files")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

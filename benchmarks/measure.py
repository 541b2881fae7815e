"""Running a command as a user would, and taking its time and peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

PACELINE = [sys.executable, "-m", "paceline"]


def torchrun(ranks):
    private = [sys.executable, Path(__file__).parent.parent / "tests" / "loopback.py"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*private, *launcher, f"--nproc-per-node={ranks}"]


class Measured(NamedTuple):
    seconds: float
    peak_mb: float
    result: Any  # what it printed, parsed


def measure(command, parse=json.loads, **environment) -> Measured:
    """A child's peak memory starts at its parent's, so keep the calling process small."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{errors.read().decode()}")
        peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        return Measured(seconds, peak_mb, parse(output.read()))


def step_seconds(run, skip):
    """A run's mean time for a step, after its first `skip`."""
    rows = map(json.loads, Path(run, "attempts/001/metrics.jsonl").read_text().splitlines())
    times = [row["time"] for row in rows if "train" in row][skip - 1 :]
    return (times[-1] - times[0]) / (len(times) - 1)

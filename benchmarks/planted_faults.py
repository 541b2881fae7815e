"""Does `diagnose` name the rank and the line of a planted fault, and predict what fixing it gains?

Each script in faults/ is healthy unless it is given the name of a fault. A comment marks the guilty line and rank:
`# planted: NAME on RANK`, where RANK may be `all`. The end of its docstring says how it is launched. The measured gain
comes from the script's own clock, with the fault and without. A shared machine's speed drifts, so "without" is the
mean of a healthy run just before and one just after. The result is a Markdown table.

usage: planted_faults.py [SCRIPT...]
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from measure import PACELINE, measure, torchrun

FAULTS = Path(__file__).with_name("faults")


def watch(script, fault):
    """The seconds of a step, and the findings."""
    ranks = re.search(r"Launch: (?:python|torchrun (\d+))", script.read_text())[1]
    command = [*(torchrun(ranks) if ranks else [sys.executable]), script, fault]
    with tempfile.TemporaryDirectory() as folder:
        output = measure(
            [*PACELINE, "watch", "--out", folder, "--", *command],
            parse=bytes.decode,
            PYTHONPATH=str(FAULTS),
            OMP_NUM_THREADS="1",
            GLOO_SOCKET_IFNAME="lo",
        ).result
        findings = measure([*PACELINE, "diagnose", folder, "--json"]).result["findings"]
    return json.loads(re.search(r'\{"step_seconds.*?}', output)[0])["step_seconds"], findings


def planted(script):
    for number, line in enumerate(script.read_text().splitlines(), 1):
        for name, rank in re.findall(r"(\w+) on (\w+)", line.partition("# planted:")[2]):
            yield name, None if rank == "all" else int(rank), f"{script.name}:{number}"


def main(scripts):
    print("| Script | Fault | Rank | Top finding | Right | Predicted | Measured | Error |\n" + "|---" * 8 + "|")
    right, close, clean = [], [], []
    for script in scripts:
        healthy, faults, rows = [watch(script, "none")], list(planted(script)), []
        for name, rank, where in faults:
            seconds, findings = watch(script, name)
            healthy.append(watch(script, "none"))
            gain = 2 * seconds / (healthy[-2][0] + healthy[-1][0])
            top = findings[0] if findings else {"kind": "nothing", "rank": "none", "where": [], "speedup": 1}
            error = top["speedup"] / gain - 1
            right.append((top["rank"], top["where"][:1]) == (rank, [where]))
            close.append(abs(error) <= 0.2)
            verdict = "yes" if right[-1] else f"NO: rank {top['rank']}, {top['where'][:1]}"
            rows.append(
                f"| | {name.replace('_', ' ')} | {'all' if rank is None else rank} | {top['kind']} | {verdict}"
                f" | {top['speedup']:.2f}x | {gain:.2f}x | {error:+.0%} |"
            )
        clean += (not findings for _, findings in healthy)
        said = ", ".join(f"{f['kind']} {f['share']:.0%}" for _, findings in healthy for f in findings)
        verdict = f"{said} | NO" if said else "nothing | yes"
        print(f"| `{script.stem}` | none, {len(healthy)} times | | {verdict} | | | |")
        print(*rows, sep="\n", flush=True)
    print(f"\n{sum(right)} of {len(right)} right, {sum(close)} within 20%; {sum(clean)} of {len(clean)} healthy")


if __name__ == "__main__":
    main([Path(name).absolute() for name in sys.argv[1:]] or sorted(FAULTS.glob("*/*.py"), reverse=True))

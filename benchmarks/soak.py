"""Kill and damage runs of every recipe at random, and check that each still ends on the bits of an unbroken one.

Every launch is a real process with real ranks, workers and a mirror. To save importing torch hundreds of times, the
launches are forked from this process, and their ranks from them.

usage: soak.py [KILLS [CORRUPTIONS [SEED]]]
"""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import torch._dynamo
import torch.distributed.fsdp
import transformers.models.llama.modeling_llama  # noqa: F401
from corpora import tiny_recipe
from support import checkpoint, descendants, flip_byte, is_alive, show, wait_until

import paceline.engine.attempt  # noqa: F401
from paceline.cli.main import main as command
from paceline.core.run import Run
from paceline.recipes import BUILT_IN

STEPS, PATIENCE = 24, 120
FORKING = multiprocessing.get_context("fork")
LAYOUTS = [(1, "ddp"), (2, "zero3"), (3, "ddp"), (2, "ddp"), (3, "zero3"), (2, "zero1"), (3, "zero2")]
# What shows, among a run's files, that it is at one of the moments to kill it in.
MOMENTS = {
    "preparing": "data",
    "saving": "checkpoints/.writing-*",
    "pruning": "checkpoints/.removing-*",
    "uploading": "checkpoints/.sending-*",
    "resuming": "attempts/{next:03d}",
    "at any time": None,
}
DAMAGE = {
    "flipped": lambda path, chance: flip_byte(path, chance.randrange(path.stat().st_size)),
    "cut": lambda path, chance: os.truncate(path, chance.randrange(path.stat().st_size)),
    "missing": lambda path, _: path.unlink(),
}


class Launch:
    def __init__(self, arguments):
        self.pid, self.status = os.fork(), None
        if self.pid:
            return
        status = 1
        try:
            os.setsid()
            for stream in (1, 2):
                os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            multiprocessing.get_context = lambda _=None: FORKING
            status = command(list(map(str, arguments)))
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            sys.stderr.flush()
            os._exit(status)

    def ended(self):
        if self.status is None and (waited := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(waited[1])
        return self.status is not None

    def wait(self):
        """Nothing may hang, and nothing of the job's session may stay."""
        wait_until(self.ended, PATIENCE)
        wait_until(lambda: not any(map(self._is_ours, filter(str.isdigit, os.listdir("/proc")))), 20)  # noqa: PTH208
        return self.status

    def _is_ours(self, pid):
        with suppress(OSError):
            return os.getsid(int(pid)) == self.pid and is_alive(pid)


def kill(train, chance, moment):
    """Returns who was killed, or None if the run ended first."""
    run, began = Run("run"), time.monotonic()
    sign = MOMENTS[moment] and MOMENTS[moment].format(next=len(list(run.path.glob("attempts/*"))) + 1)
    job, delay = Launch(train), chance.uniform(0, 1.5)
    while not job.ended() and not (any(run.path.glob(sign)) if sign else time.monotonic() - began > delay):
        assert time.monotonic() - began < PATIENCE, "it hangs"
        time.sleep(0.0002)
    time.sleep(chance.uniform(0, 0.02) * (moment in ("preparing", "resuming")))
    victims = []
    with suppress(OSError):
        family = [] if job.ended() else [job.pid, *descendants(job.pid)]
        victims = family if chance.random() < 0.5 else chance.sample(family, min(1, len(family)))
    for pid in victims:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    job.wait()
    return victims and ("all" if len(victims) > 1 else "one")


def corrupt(chance, kind):
    run = Run("run")
    files = {
        "a checkpoint": list(run.checkpoint(run.saved_steps()[-1]).iterdir()) if len(run.saved_steps()) > 1 else [],
        "prepared data": list(run.data.rglob("[!.]*.*")) if run.saved_steps() else [],
        "the metrics": list(run.path.glob("attempts/*/metrics.jsonl")),
    }[kind]
    if files := sorted(file for file in files if file.stat().st_size):
        DAMAGE[chance.choice(list(DAMAGE))](chance.choice(files), chance)
    return bool(files)


def finish(train):
    """As a user would: a message that prepared data is damaged says to delete it."""
    for _ in range(2):
        Path("log").write_text("")
        status = Launch(train).wait()
        assert "Traceback" not in Path("log").read_text(), Path("log").read_text()
        if not status:
            return
        assert status == 2, Path("log").read_text()
        assert "damaged" in Path("log").read_text(), Path("log").read_text()
        shutil.rmtree("run/data")
    raise AssertionError(Path("log").read_text())


def one_run(name, procs, strategy, chance, done, wanted):
    flags, noise, micro_batch = tiny_recipe(name)
    flags += [*noise, "--steps", STEPS, "--procs", procs, "--strategy", strategy, "--micro-batch", micro_batch]
    assert Launch(["train", *flags, "--out", "unbroken"]).wait() == 0, Path("log").read_text()
    train = ["train", *flags, "--out", "run", "--save-every", 1, "--keep", 2, "--workers", chance.randrange(2)]
    train += ["--mirror", (mirror := Path("mirror").absolute().as_uri())]
    damaged, run = set(), Run("run")
    for moment in ["preparing", *chance.choices(list(MOMENTS)[1:], k=9)]:
        sound = max(run.saved_steps(), default=0)
        if not done >= wanted and (who := kill(train, chance, moment)):
            done.update(["kills", f"kills {moment}", f"kills of {who}"])
        assert damaged or max(run.saved_steps(), default=0) >= sound, "a checkpoint was lost"
        is_owed = done["corruptions"] < wanted["corruptions"] * (done["kills"] + 1) // wanted["kills"]
        kind = chance.choice(sorted({"a checkpoint", "prepared data", "the metrics"} - damaged) or ["the metrics"])
        if is_owed and corrupt(chance, kind):
            done.update(["corruptions", f"corruptions of {kind}"])
            damaged.add(kind)
        if run.saved_steps()[-1:] == [STEPS]:
            break
    finish(train)
    assert Launch(["resume", mirror, "--out", "fetched"]).wait() == 0, Path("log").read_text()
    for copy in ("run", "fetched"):
        torch.testing.assert_close(checkpoint(copy), checkpoint("unbroken"), rtol=0, atol=0)
    for ours, theirs in zip(show("run")["losses"], show("unbroken")["losses"], strict=True):
        assert ours == theirs or (ours is None and "the metrics" in damaged)


def main(kills=200, corruptions=50, seed=0):
    chance, done, wanted = random.Random(seed), Counter(), Counter(kills=kills, corruptions=corruptions)
    for name, layout in zip(itertools.cycle(BUILT_IN), itertools.cycle(LAYOUTS)):
        if done >= wanted:
            break
        os.chdir(folder := tempfile.mkdtemp(prefix="soak-"))  # which stays if the run fails, to be looked at
        os.environ["XDG_CACHE_HOME"] = folder
        print(name, *layout, folder, file=sys.stderr, flush=True)
        one_run(name, *layout, chance, done, wanted)
        shutil.rmtree(folder)
        done["runs"] += 1
    print(*(f"{count} {what}" for what, count in sorted(done.items())), sep="\n")
    print("No run was lost, no bit differed, nothing hung, and no process stayed.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

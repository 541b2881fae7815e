"""One launch of a run, on one rank: set everything up in order, run the loop, and record how it ended."""

import dataclasses
import platform
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

import paceline
from paceline.core.config import Config, Execution, number_range
from paceline.core.console import Progress, mute, say, short_number
from paceline.core.errors import UserError, require
from paceline.core.recipe import Recipe, defines
from paceline.core.request import Request
from paceline.core.run import Attempt, Run
from paceline.core.source import defaults_of
from paceline.core.summary import best_validation, history
from paceline.core.values import plain, updated
from paceline.diagnose.alarm import Alarm
from paceline.diagnose.hangs import PROMPT
from paceline.diagnose.run import say_verdict
from paceline.engine import failures, opening
from paceline.engine.blocks import recompute
from paceline.engine.checkpoint.saver import Saver, tidy
from paceline.engine.checkpoint.state import restore
from paceline.engine.choices import NO_MEMORY, Choice, choose_all, memory_setting
from paceline.engine.device import hardware_name, pick_device
from paceline.engine.feed import Feed
from paceline.engine.fingerprint import check_unchanged
from paceline.engine.group import Group
from paceline.engine.journal import Journal
from paceline.engine.loader import Fetcher
from paceline.engine.loop import run_loop, steps
from paceline.engine.metrics import Metrics
from paceline.engine.objective import Objective, build_model
from paceline.engine.parallel.strategies import learner_for, parallelize
from paceline.engine.process import keep_freed_memory, share_cores
from paceline.engine.profiling import Profiling
from paceline.engine.step import Learner
from paceline.engine.supported import warn_of_unused_flags
from paceline.engine.taking_over import take_over
from paceline.engine.tasks import SideWork
from paceline.engine.utilisation import utilisation_per_item
from paceline.launch.ranks import Place
from paceline.launch.signals import ProfileRequest, StopRequest
from paceline.timing.recorder import Recorder, rank_file
from paceline.timing.spans import Spans
from paceline.trackers.uploading import uploading

_NETWORK_DELAY = 10  # seconds for a new name to show on another node


def run_attempt(request: Request, recipe: Recipe, place: Place, began: float) -> None:
    if place.rank:
        mute()
    share_cores(place)
    run, defaults, group = Run(request.out), defaults_of(recipe), Group(place)
    _require_one_job(request, group)
    with failures.explained(), ExitStack() as stack:
        group.first(lambda: stack.enter_context(run.locked(taking_over=bool(request.values.get("take_over")))))
        if (opened := group.first(lambda: opening.open_run(request, defaults, run))) is None:
            return
        _require_shared(run, group)
        execution = dataclasses.replace(opened.execution, procs=1 if place.scheduled else place.local_world)
        objective, splits = _build(request, recipe, defaults, run, opened, group)
        opened = opened._replace(start=opened.start or group.first(lambda: take_over(run, recipe, objective.model)))
        if execution.recompute and not recompute(recipe, objective.model):
            say("Warning: --recompute works block by block, and this model has none. Give the recipe a blocks().")
        parallel = parallelize(objective, execution, group)
        limit = defaults.presets.get(request.preset or "", {}).get("micro_batch")
        choices = choose_all(parallel, splits["train"], opened, limit)
        spans = Spans(began)
        learner = learner_for(parallel, choices["micro_batch"].value, spans)
        warn_of_unused_flags(learner.optimizer, recipe.config, run.record()["given"])
        if opened.start:
            restore(learner, run.checkpoint(opened.start))
        stop = stack.enter_context(StopRequest())
        attempt = group.first(lambda: _begin(run, opened, execution, choices, objective, place))
        if place.rank == 0:
            stack.enter_context(uploading(run, execution, opened.start))
        with failures.recorded_in(attempt):
            early = _train(run, attempt, learner, splits, opened.start, execution, choices, stop, spans)
        group.first(lambda: _end(run, attempt, early))  # every rank has closed its recording once this returns
        if place.rank == 0:
            say_verdict(run, attempt)


def _build(
    request: Request, recipe: Recipe, defaults: Config, run: Run, opened: opening.Opening, group: Group
) -> tuple[Objective, dict[str, Fetcher]]:
    """The data, and the model with the weights that this attempt starts from."""
    device = group.each(lambda: pick_device(opened.execution.device, group.place))[group.rank]
    if defines(recipe, "preview"):
        require("PIL.Image", "Drawing previews", package="pillow")  # now, and not at the first one
    opening.attach(recipe, updated(defaults, opened.settings), run)
    group.first(lambda: opening.prepare(recipe, run, new=opened.new))
    splits = opening.open_splits(recipe)
    if opened.new:
        recipe.config = updated(recipe.config, {"steps": opening.steps_for(splits["train"])})
    model = build_model(recipe)
    stored = opening.load_start(recipe, model, run.checkpoint(opened.start) if opened.start else None)
    group.first(lambda: opening.record_run(request, run, recipe, defaults, splits, model, new=opened.new))
    group.each(lambda: check_unchanged(run.record()["data"], splits, recipe.config.data) if group.rank else None)
    return Objective(recipe, model, device, stored), splits


def _train(
    run: Run,
    attempt: Attempt,
    learner: Learner,
    splits: dict[str, Fetcher],
    start: int,
    execution: Execution,
    choices: dict[str, Choice],
    stop: StopRequest,
    spans: Spans,
) -> bool:
    """Returns whether the recipe has declared the run done before its last step."""
    config, device, group = learner.config, learner.objective.device, learner.parallel.group
    first, last = start + 1, min(config.steps, execution.stop_at or config.steps)
    best = group.first(lambda: best_validation(run))
    validated = group.first(lambda: start in [row["step"] for row in history(run)[1]])
    mfu = utilisation_per_item(learner.parallel, splits["train"])
    keep_freed_memory(device.type)

    def note_limit(size: int) -> None:
        limit = {"micro_batch": size, "of": memory_setting(execution, learner.objective, group)}
        smaller = {"micro_batch": Choice(size, NO_MEMORY)._asdict()}
        attempt.update(memory_limit=limit, choices=attempt.record()["choices"] | smaller)

    with ExitStack() as stack:
        numbers, log = range(first, last + 1), rank_file(attempt.path, "workers", group.rank)
        sizes = choices["micro_batch"].value, choices["workers"].value
        # Its workers fork here, before our own threads start.
        feed = stack.enter_context(closing(Feed(splits, learner.parallel, numbers, *sizes, log, note_limit)))
        stack.enter_context(_recorded(attempt, spans, group))
        journal = stack.enter_context(closing(Journal(run, attempt, group.rank, first)))
        saver = stack.enter_context(closing(Saver(run, group, execution.keep, best["step"] if best else None)))
        progress = stack.enter_context(Progress("Training", last, start))
        metrics = Metrics(group, journal, progress, feed.plan, config.steps, learner.objective.recipe.unit, mfu)
        side = SideWork(learner, execution, metrics, journal, saver, feed, best, start)
        planned = _profiled_steps(execution.profile, first, last)
        profiling = stack.enter_context(closing(Profiling(attempt.traces, group.rank, device, spans, planned)))
        wishes = side.wishes | {"stop": lambda: stop.requested, "profile": stack.enter_context(ProfileRequest()).take}
        if start and not validated:
            side.catch_up()
        profiling.after(start)
        spans.begin(start)
        training = steps(learner, feed, numbers, wishes, spans)
        run_loop(map(metrics.add, training), [*side.tasks, profiling.task], spans, lambda: side.done)
        with spans("save"):
            saver.wait()
    return side.done


def _profiled_steps(given: str | None, first: int, last: int) -> tuple[int, int] | None:
    steps = None if given is None else number_range(given, "--profile")
    if steps and (steps[0] > last or steps[1] < first):
        say(f"Warning: --profile is {given}, but this launch runs the steps {first} to {last}. Nothing is profiled.")
    return steps


@contextmanager
def _recorded(attempt: Attempt, spans: Spans, group: Group) -> Iterator[None]:
    def folder_if_stalled() -> Path | None:
        return attempt.path if spans.seconds_in_step() > PROMPT else None

    with closing(Recorder(attempt.path, spans, group.rank, group.world)), ExitStack() as stack:
        if group.rank < 2:
            stack.enter_context(closing(Alarm(folder_if_stalled, deputy=group.rank == 1)))
        yield


def _require_one_job(request: Request, group: Group) -> None:
    if len(outs := set(group.gather(request.out))) > 1:
        raise UserError(
            f"The {group.world} tasks of this launch are ranks of one run, but they name {len(outs)} different --out"
            " folders. For separate runs, start each with an srun of its own."
        )


def _require_shared(run: Run, group: Group) -> None:
    """A folder of the same name on each node's own disk doesn't count."""
    if group.world == group.place.local_world:
        return
    token = group.first(lambda: Path(tempfile.mkdtemp(prefix=".shared-", dir=run.path)))
    deadline = time.monotonic() + _NETWORK_DELAY
    while not (seen := (run.path / token.name).exists()) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(group.gather(seen)) if not sees]
    group.first(token.rmdir)
    if blind:
        raise UserError(
            f"Rank {blind[0]} doesn't see what rank 0 writes to {run.path}, so a checkpoint would lack its part."
            " Put --out on a file system that all nodes share."
        )


def _begin(
    run: Run,
    opened: opening.Opening,
    execution: Execution,
    choices: dict[str, Choice],
    objective: Objective,
    place: Place,
) -> Attempt:
    start = opened.start
    record, hardware, threads = run.record(), hardware_name(objective.device), torch.get_num_threads()
    details: dict[str, Any] = {
        "state": "running",
        "start": start,
        "began": time.time(),
        "execution": plain(execution),
        "choices": {name: choice._asdict() for name, choice in choices.items()},
        "memory_limit": opened.memory_limit,
        "world": place.world,
        "threads": threads,
        "hardware": hardware,
        "versions": {"paceline": paceline.__version__, "torch": torch.__version__, "python": platform.python_version()},
    }
    attempt = run.new_attempt(details)
    tidy(run, start, aside=attempt.path / "damaged")
    say(
        f"{f'Resuming {run} from step {start} of' if start else f'Training {run} for'} {record['steps']} steps:"
        f" {short_number(record['parameters'])} parameters, {record['data']['train']['samples']:,} training samples,"
        f" on {hardware} ({place.world} x {threads} threads)."
    )
    for name, choice in choices.items():
        if choice.automatic:
            say(f"  {name.replace('_', '-')} {choice.value}: {choice.reason}")
    return attempt


def _end(run: Run, attempt: Attempt, early: bool) -> None:
    step, record = run.saved_steps()[-1], run.record()
    length = step if early else record["steps"]
    if length < record["steps"]:
        say(f"The target is reached, so the run finishes at step {step} and not {record['steps']}.")
        run.write_record(record | {"steps": step})
    attempt.update(state="finished" if step == length else "stopped", ended=time.time())
    if step < length:
        say(f"Saved and stopped at step {step} of {length}. To go on: paceline resume {shlex.quote(str(run))}")

"""From planned micro-batches to tensors, in this process or in prefetching workers, with the same result."""

import functools
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from paceline.core.errors import UserError
from paceline.core.recipe import Recipe, defines
from paceline.data.plan import MicroBatch
from paceline.engine.batches import as_tensors
from paceline.engine.failures import worker_died
from paceline.engine.seeding import key_for, seed_host, seed_torch, without_python_draws
from paceline.launch.signals import end_with_parent
from paceline.timing.workers import WorkerRecorder


class Loaded(NamedTuple):
    batch: Any
    weight: float  # what the recipe's mean is over
    seed: int
    samples: int


class Fetcher(Dataset[Loaded | UserError]):
    """One split of a recipe's data, indexed by micro-batch."""

    def __init__(self, recipe: Recipe, dataset: Any) -> None:
        name = f"{type(recipe).__name__}.data()"
        readable = hasattr(dataset, "__getitem__") or hasattr(dataset, "fetch_batch")
        if isinstance(dataset, IterableDataset) or not readable or not hasattr(dataset, "__len__"):
            raise UserError(
                f"{name} returned a {type(dataset).__name__}. Return a data set with __len__ and __getitem__,"
                " not a loader or a stream: paceline orders and batches the samples so that it can resume."
            )
        if isinstance(dataset, tuple) and len(dataset) == 2 and all(getattr(part, "ndim", 0) for part in dataset):
            raise UserError(f"{name} returned two arrays. Return them as torch.utils.data.TensorDataset(x, y).")
        self.recipe, self.dataset, self.samples = recipe, dataset, len(dataset)
        self._collates = defines(recipe, "collate")
        self._draws = False

    @classmethod
    def of(cls, recipe: Recipe, split: str) -> "Fetcher | None":
        """None where the split is absent or empty."""
        seed_host(key_for(recipe.config.seed, "data"))  # the same for both splits, so a random_split agrees
        try:
            dataset = recipe.data(split)
        except FileNotFoundError as error:
            raise UserError(f"The recipe's data is missing: {error}. Check the path, or give it with --data.") from None
        fetcher = None if dataset is None else cls(recipe, dataset)
        return fetcher if fetcher and fetcher.samples else None

    def fetch(self, micro: MicroBatch) -> Loaded:
        if hasattr(self.dataset, "fetch_batch"):
            batch = as_tensors(self.dataset.fetch_batch(micro.indices, micro.keys))
        elif self._collates:
            samples = self.items(micro)
            seed_host(key_for(micro.seed, "collate"))
            batch = self.recipe.collate(samples)
        elif type(self.dataset) is TensorDataset:  # one gather gives what stacking its rows would
            batch = [tensor[torch.from_numpy(micro.indices)] for tensor in self.dataset.tensors]
        else:
            batch = self._default_collate(self.items(micro))
        count = self.recipe.count(batch)
        weight = float(len(micro.indices) if count is None else count)
        if not weight >= 0:
            raise UserError(f"{type(self.recipe).__name__}.count() returned {count}. It must be 0 or more.")
        return Loaded(batch, weight, micro.seed, len(micro.indices))

    def items(self, micro: MicroBatch) -> list[Any]:
        """Each sample, as it comes out when all three generators are seeded from its key."""
        # Seeding `random` and NumPy costs more than a simple sample does, so it waits until the data set is seen
        # to draw from them. The micro-batch in which that happens is fetched again.
        if not self._draws and (samples := without_python_draws(lambda: self._items(micro, seed_torch))):
            return samples
        self._draws = True
        return self._items(micro, seed_host)

    def _items(self, micro: MicroBatch, seed: Callable[[int], None]) -> list[Any]:
        samples = []
        for index, key in zip(micro.indices.tolist(), micro.keys.tolist(), strict=True):
            seed(key)
            samples.append(self.dataset[index])
        return samples

    def __getitem__(self, micro: MicroBatch) -> Loaded | UserError:
        try:
            return self.fetch(micro)
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def _default_collate(self, samples: list[Any]) -> Any:
        try:
            return self.recipe.collate(samples)
        except (RuntimeError, TypeError) as error:
            raise UserError(
                f"The samples can't be stacked into a batch: {error}. Give {type(self.recipe).__name__} a method"
                " collate(self, samples) that pads them."
            ) from None


class Loader:
    """Iterates over a plan's micro-batches, loaded. Its workers last until `close`."""

    def __init__(
        self, fetcher: Fetcher, plan: Iterable[MicroBatch], workers: int, device: torch.device, log: Path | None = None
    ) -> None:
        """The workers' sampled stacks go to `log`."""
        self._fetcher, self._plan = fetcher, plan
        self._loader = None
        if workers:
            self._loader = DataLoader(
                fetcher,
                batch_size=None,
                sampler=plan,
                collate_fn=_as_it_is,
                num_workers=workers,
                persistent_workers=True,
                prefetch_factor=4,
                pin_memory=device.type == "cuda",
                worker_init_fn=functools.partial(_start_worker, os.getpid(), log),
                multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
            )

    def __iter__(self) -> Iterator[Loaded]:
        if self._loader is None:
            return map(self._fetcher.fetch, self._plan)
        return _received(iter(self._loader))

    def close(self) -> None:
        if self._loader is None or (running := self._loader._iterator) is None:
            return
        workers = running._workers  # type: ignore[attr-defined]
        running._shutdown_workers()  # type: ignore[attr-defined]
        for worker in workers:
            worker.kill()  # one that is stuck has ignored torch's SIGTERM


def _as_it_is(loaded: Any) -> Any:
    return loaded


def _received(batches: Iterator[Loaded | UserError]) -> Iterator[Loaded]:
    try:
        for loaded in batches:
            if isinstance(loaded, UserError):
                raise loaded
            yield loaded
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        if "DataLoader worker" in str(error):  # the data set's own, which torch has passed on
            raise
        raise worker_died("ended while it handed over a batch") from None


def _start_worker(rank_pid: int, log: Path | None, _: int) -> None:
    # A terminal or a scheduler signals every process of the job, and the rank needs its workers for one more step.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    end_with_parent(rank_pid)
    if log:
        WorkerRecorder(log)

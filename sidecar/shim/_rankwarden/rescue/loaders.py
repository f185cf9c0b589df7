"""Follows the script's DataLoaders, and makes them repeat the interrupted epoch after a rescue.

A loader shuffles and seeds its workers when its iteration begins. The restored generators have long
moved on from there, so a script that skips to its position would repeat some samples and miss
others. So the generators are set back for those draws, and forward again after the skipped batches.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from itertools import count
from typing import Any, Callable, Dict, Iterable, Mapping, NamedTuple, Sized, Tuple

from torch.utils import data
from torch.utils.data import dataloader

from . import NoRescue
from .batches import Position, describe_indices
from .generators import Generator

ITERATORS = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
RANDOM_SAMPLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
MAX_WRAPPERS = 4
# A worker adds its number to the seed.
MAX_WORKERS = 1 << 16
# Attributes of an iterator: its `_Epoch`, and the indices of the batches that it has yet to give.
EPOCH, PENDING = "_rankwarden_epoch", "_rankwarden_pending"

# A sampler's type, and a number that tells apart those that iterate at the same time.
Slot = Tuple[str, int]
Positions = Dict[Slot, Position]


class Draw(NamedTuple):
    # The number of steps that had been finished.
    step: int
    # By name: the state before it, of each generator that it moved.
    states: dict[str, Any]
    # Whether persistent workers were already running, so that no seed was drawn for them.
    had_workers: bool
    # The type of the loader's outermost sampler.
    sampler: str


class _Epoch:
    """One iteration of a loader."""

    def __init__(self, loader: Any, slot: Slot, earlier: dict[str, Draw]) -> None:
        self.owner, self.slot, self.earlier = id(loader), slot, earlier
        self.iterator: Callable[[], Any] = lambda: None
        self.is_over = self.is_replayed = self.trains = False
        self.sampler = type(loader._index_sampler).__name__
        self.has_indices = not isinstance(loader.dataset, data.IterableDataset)
        self.has_order = not _is_independent(_innermost(loader._index_sampler))
        # The number of batches, and that before the last step in which it gave one.
        self.count = self.count_before = 0
        self.step = -1
        self.indices: Any = None

    def position(self, step: int) -> Position:
        indices = describe_indices(self.indices) if self.has_indices and self.count else None
        is_open = self.has_order and not self.is_over and self.iterator() is not None
        skipped = self.count_before if step == self.step else self.count
        return Position(skipped, indices, self.count if is_open and self.trains else 0)


class Loaders:
    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self._generators = generators
        # A loader may draw in `iter`, and in the first `next`.
        self._draws: dict[Slot, dict[str, Draw]] = {}
        self._epochs: dict[Slot, _Epoch] = {}
        # The number of finished steps, and whether this attempt has yet to run the model.
        self.progress: Callable[[], tuple[int, bool]] = lambda: (0, False)
        self.is_training: Callable[[], bool] = lambda: True
        self._is_replaying = False
        self._positions: Positions | None = None
        self._to_last_step: Callable[[], None] = lambda: None
        self._at_protect: dict[str, Any] = {}
        # Whether the script drew random numbers between a restore and its first `iter`.
        self.has_script_drawn = False
        # Whether a loader's workers have restarted with other random states than they had.
        self.has_new_seeds = False
        # What is added to the seed of the workers that are starting.
        self.seed_offset = 0

    def read(self) -> Any:
        return tuple((slot, tuple(draws.items())) for slot, draws in list(self._draws.items()))

    def load(self, state: Any) -> None:
        self._draws = {slot: dict(draws) for slot, draws in state}

    def replay(self, positions: Positions | None, to_last_step: Callable[[], None]) -> None:
        """`positions` are those of the failed attempt, unless it had another number of ranks.

        `to_last_step` sets the generators to their states at the end of the rescued step.
        """
        self._is_replaying, self._at_protect = True, self._states()
        self._positions, self._to_last_step = positions, to_last_step

    def positions(self) -> Positions:
        step, _ = self.progress()
        return {slot: it.position(step) for slot, it in list(self._epochs.items())}

    def used_indices(self) -> list[str | None]:
        """Of the last batch of each loader that has given one, and that has an order to keep."""
        used = [it for it in list(self._epochs.values()) if it.count]
        return [it.position(0).indices for it in used if it.has_order] if used else [None]

    def begin(self, loader: Any, start: Callable[[], Any]) -> Any:
        """`start` is the loader's own `__iter__`."""
        step, is_starting = self.progress()
        if is_starting and self._at_protect:
            self.has_script_drawn, self._at_protect = self._states() != self._at_protect, {}
            # The generators were set back in case the script shuffles by itself, and it has not.
            if not self.has_script_drawn:
                self._to_last_step()
        sampler = _innermost(loader._index_sampler)
        kind = type(sampler).__name__
        slot = next((kind, n) for n in count() if self._is_free((kind, n), loader))
        may_replay = self._is_replaying and is_starting and self._may_replay(sampler)
        epoch = _Epoch(loader, slot, self._draws.get(slot, {}) if may_replay else {})
        first = epoch.earlier.get("iter")
        if first and first.had_workers and first.states and loader._iterator is None:
            start()
        if had_workers := loader._iterator is not None:
            vars(loader._iterator).pop(PENDING, None)
        self._draws[slot] = {}
        # A sampler that skips for the script would give later samples the first ones' numbers.
        is_wrapped = first is not None and first.sampler != epoch.sampler
        self.seed_offset = step * MAX_WORKERS if is_wrapped else 0
        if first and loader.num_workers:
            self.has_new_seeds |= first.had_workers or is_wrapped
        iterator = self._draw(epoch, "iter", start, had_workers)
        if type(iterator) in ITERATORS:
            epoch.iterator, self._epochs[slot] = weakref.ref(iterator), epoch
            vars(iterator)[EPOCH] = epoch
            self._check_skipped(epoch)
        return iterator

    def fetch(self, epoch: _Epoch, action: Callable[[], Any], pending: deque[Any]) -> Any:
        """`action` is the iterator's own `__next__`."""
        try:
            batch = action() if epoch.count else self._draw(epoch, "next", action)
        except StopIteration:
            epoch.is_over = True
            raise
        finally:
            if pending:
                epoch.indices = pending.popleft()
        if (step := self.progress()[0]) != epoch.step:
            epoch.step, epoch.count_before = step, epoch.count
        epoch.count += 1
        epoch.trains = epoch.trains or self.is_training()
        self._check_skipped(epoch)
        return batch

    def _may_replay(self, sampler: Any) -> bool:
        if _is_independent(sampler) or hasattr(sampler, "state_dict"):
            return False
        # At another size nothing checks that batches are skipped, and a stream's often are not.
        return self._positions is not None or isinstance(sampler, Sized)

    def _is_free(self, slot: Slot, loader: Any) -> bool:
        epoch = self._epochs.get(slot)
        return not epoch or epoch.owner == id(loader) or epoch.is_over or epoch.iterator() is None

    def _check_skipped(self, epoch: _Epoch) -> None:
        if epoch.is_replayed and self.progress()[1] and self._positions:
            position = self._positions.get(epoch.slot)
            if position and epoch.count == position.skipped:
                self._to_last_step()

    def _states(self) -> dict[str, Any]:
        return {name: it.read() for name, it in self._generators.items()}

    def _draw(
        self, epoch: _Epoch, call: str, action: Callable[[], Any], had_workers: bool = False
    ) -> Any:
        (step, is_starting), earlier = self.progress(), epoch.earlier.get(call)
        sampler = epoch.sampler
        # One that followed the rescued step draws the same again from the restored generators.
        if is_starting and earlier and (earlier.step < step or earlier.had_workers):
            epoch.is_replayed |= earlier.step < step or not earlier.states
            step, sampler = earlier.step, earlier.sampler
            for name in earlier.states.keys() & self._generators.keys():
                self._generators[name].load(earlier.states[name])
        before = self._states()
        result = action()
        moved = {name: it for name, it in before.items() if self._generators[name].read() != it}
        self._draws.setdefault(epoch.slot, {})[call] = Draw(step, moved, had_workers, sampler)
        return result


def _innermost(sampler: Any) -> Any:
    """A resumed script may add a wrapper, such as accelerate's SkipBatchSampler."""
    for _ in range(MAX_WRAPPERS):
        inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
        sampler = next((it for it in inner if isinstance(it, Iterable)), sampler)
    return sampler


def _is_independent(sampler: Any) -> bool:
    """Such a sampler serves as an endless stream, in which scripts skip nothing."""
    is_random = isinstance(sampler, data.RandomSampler) and sampler.replacement
    return bool(is_random and sampler.num_samples > len(sampler.data_source))


def check_not_shuffled(variables: Iterable[tuple[str, Any]]) -> None:
    for name, value in variables:
        if type(value) in ITERATORS and (value._num_workers or value._num_yielded):
            sampler = _innermost(value._index_sampler)
            if isinstance(sampler, RANDOM_SAMPLERS):
                raise NoRescue(
                    f"the DataLoader iterator `{name}` has already shuffled; create it after "
                    "calling protect"
                )


def intercept(current: Callable[[], Loaders | None]) -> None:
    """Makes every DataLoader report to `current()`."""
    start, base = data.DataLoader.__iter__, dataloader._BaseDataLoaderIter

    @functools.wraps(start)
    def begin(loader: Any) -> Any:
        loaders = current()
        return loaders.begin(loader, lambda: start(loader)) if loaders else start(loader)

    def next_index(iterator: Any) -> Any:
        indices = base._next_index(iterator)
        vars(iterator).setdefault(PENDING, deque()).append(indices)
        return indices

    def next_batch(iterator: Any) -> Any:
        pending, epoch = vars(iterator).setdefault(PENDING, deque()), vars(iterator).get(EPOCH)
        if epoch and (loaders := current()):
            return loaders.fetch(epoch, lambda: base.__next__(iterator), pending)
        pending.clear()
        return base.__next__(iterator)

    def set_seed(iterator: Any, seed: int) -> None:
        vars(iterator)["_base_seed"] = seed + (loaders.seed_offset if (loaders := current()) else 0)

    data.DataLoader.__iter__ = begin
    for kind in ITERATORS:
        kind._next_index, kind.__next__ = next_index, next_batch
        kind._base_seed = property(lambda iterator: vars(iterator)["_base_seed"], set_seed)

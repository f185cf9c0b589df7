"""Makes a data loader draw the interrupted epoch's order again after a rescue.

A sampler shuffles when its iteration begins. The restored generators have long moved on from there,
so a script that skips to its position would otherwise repeat some samples and miss others.
"""

from __future__ import annotations

import functools
import inspect
from itertools import chain, count, islice
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from torch.utils import data

from .generators import Generator

# A BatchSampler covers any sampler inside it. Other batch samplers may use one of the rest.
SAMPLERS = (
    data.BatchSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)

# A sampler's types, and a number that tells apart those that iterate at the same time.
Slot = tuple[str, str, int]


class Shuffle(NamedTuple):
    # The number of steps that had been finished.
    step: int
    # By name: the state before it, of each generator that it moved.
    states: dict[str, Any]


class Shuffles:
    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self._generators = generators
        self._latest: dict[Slot, Shuffle] = {}
        self._active: set[Slot] = set()

    def read(self) -> Any:
        return tuple(self._latest.items())

    def load(self, state: Any) -> None:
        self._latest = dict(state)

    def follow(
        self, sampler: Any, indices: Iterator[Any], step: int, is_starting: bool
    ) -> Iterator[Any]:
        """`is_starting` says that this attempt has not run the model yet."""
        types = type(sampler).__name__, type(getattr(sampler, "sampler", None)).__name__
        slot = next(it for number in count() if (it := (*types, number)) not in self._active)
        earlier = self._latest.get(slot)
        # One that followed the rescued step is drawn again from the restored generators.
        if is_starting and earlier and earlier.step < step:
            step = earlier.step
            for name in earlier.states.keys() & self._generators.keys():
                self._generators[name].load(earlier.states[name])
        before = {name: it.read() for name, it in self._generators.items()}
        self._active.add(slot)
        try:
            first = list(islice(indices, 1))
            moved = {name: it for name, it in before.items() if self._generators[name].read() != it}
            if moved:
                self._latest[slot] = Shuffle(step, moved)
            yield from chain(first, indices)
        finally:
            self._active.discard(slot)


def intercept(follow: Callable[[Any, Iterator[Any]], Iterator[Any]]) -> None:
    """Passes each sampler's indices through `follow`, without changing when it draws."""

    def wrap(iterate: Any) -> Any:
        @functools.wraps(iterate)
        def iterate_and_follow(sampler: Any) -> Iterator[Any]:
            yield from follow(sampler, iterate(sampler))

        return iterate_and_follow

    for sampler in SAMPLERS:
        if inspect.isgeneratorfunction(sampler.__iter__):
            sampler.__iter__ = wrap(sampler.__iter__)

"""Makes a DataLoader draw the interrupted epoch's order again after a rescue.

A sampler shuffles when its iteration begins. The restored generators have long moved on from there,
so a script that skips to its position would otherwise repeat some samples and miss others.
"""

from __future__ import annotations

import weakref
from itertools import chain, count, islice
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sized

from torch.utils import data
from torch.utils.data import dataloader

from . import NoRescue
from .generators import Generator

ITERATORS = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
RANDOM_SAMPLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
MAX_WRAPPERS = 4

# A sampler's type, and a number that tells apart those that iterate at the same time.
Slot = tuple[str, int]


class Shuffle(NamedTuple):
    # The number of steps that had been finished.
    step: int
    # By name: the state before it, of each generator that it moved.
    states: dict[str, Any]


class Shuffles:
    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self._generators = generators
        # A sampler may draw in `iter`, or in the first `next`.
        self._latest: dict[tuple[Slot, str], Shuffle] = {}
        # The `id` of each slot's sampler, and its iterator.
        self._owners: dict[Slot, tuple[int, weakref.ref[Any]]] = {}
        # The number of finished steps, and whether this attempt has yet to run the model.
        self.position: Callable[[], tuple[int, bool]] = lambda: (0, False)

    def read(self) -> Any:
        return tuple(self._latest.items())

    def load(self, state: Any) -> None:
        self._latest = dict(state)

    def iterate(self, sampler: Any) -> Iterator[Any]:
        def follow() -> Iterator[Any]:
            yield from chain(self._draw((slot, "next"), lambda: list(islice(indices, 1))), indices)

        if not _has_epochs(inner := _innermost(sampler)):
            return iter(sampler)
        kind = type(inner).__name__
        slot = next((kind, n) for n in count() if self._is_free((kind, n), sampler))
        indices, followed = self._draw((slot, "iter"), lambda: iter(sampler)), follow()
        self._owners[slot] = id(sampler), weakref.ref(followed)
        return followed

    def _is_free(self, slot: Slot, sampler: Any) -> bool:
        if slot not in self._owners:
            return True
        owner, iterator = self._owners[slot]
        return owner == id(sampler) or getattr(iterator(), "gi_frame", None) is None

    def _draw(self, key: tuple[Slot, str], action: Callable[[], Any]) -> Any:
        (step, is_starting), earlier = self.position(), self._latest.get(key)
        # One that followed the rescued step is drawn again from the restored generators.
        if is_starting and earlier and earlier.step < step:
            step = earlier.step
            for name in earlier.states.keys() & self._generators.keys():
                self._generators[name].load(earlier.states[name])
        before = {name: it.read() for name, it in self._generators.items()}
        result = action()
        if moved := {k: it for k, it in before.items() if self._generators[k].read() != it}:
            self._latest[key] = Shuffle(step, moved)
        return result


def _innermost(sampler: Any) -> Any:
    """A resumed script may add a wrapper, such as accelerate's SkipBatchSampler."""
    for _ in range(MAX_WRAPPERS):
        inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
        sampler = next((it for it in inner if isinstance(it, Iterable)), sampler)
    return sampler


def _has_epochs(sampler: Any) -> bool:
    """No batches are skipped in an endless or a stateful sampler, so it must not start over."""
    is_random = isinstance(sampler, data.RandomSampler)
    is_endless = is_random and sampler.num_samples > len(sampler.data_source)
    return isinstance(sampler, Sized) and not is_endless and not hasattr(sampler, "state_dict")


def check_not_shuffled(variables: Iterable[tuple[str, Any]]) -> None:
    for name, value in variables:
        if type(value) in ITERATORS and (value._num_workers or value._num_yielded):
            if isinstance(_innermost(vars(value).get("_index_sampler")), RANDOM_SAMPLERS):
                raise NoRescue(
                    f"the DataLoader iterator `{name}` has already shuffled; create it after "
                    "calling protect"
                )


def intercept(iterate: Callable[[Any], Iterator[Any]]) -> None:
    """Makes a DataLoader's iterators call `iterate` on their sampler, in place of `iter`."""

    class SamplerProxy:
        def __init__(self, iterator: Any) -> None:
            self._sampler = vars(iterator)["_index_sampler"]

        def __iter__(self) -> Iterator[Any]:
            return iterate(self._sampler)

        def __len__(self) -> int:
            return len(self._sampler)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._sampler, name)

    def store(iterator: Any, sampler: Any) -> None:
        vars(iterator)["_index_sampler"] = sampler

    for kind in ITERATORS:
        kind._index_sampler = property(SamplerProxy, store)

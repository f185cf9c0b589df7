"""Finds the random generators that the script has made, and reads and sets them as one."""

from __future__ import annotations

import pickle
import random
import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import torch

from . import NoRescue
from .generators import Generator, TorchGenerator

# How deep attributes are followed, as in `loader.dataset.transform.rng`, and the largest container.
DEPTH, WIDTH = 3, 64


class _PickledGenerator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]

    def read(self) -> bytes:
        return pickle.dumps(self.get_state(), protocol=4)

    def load(self, state: bytes) -> None:
        self.set_state(pickle.loads(state))


class OwnGenerators:
    """Ranks may have different ones, as when only rank 0 draws samples to show."""

    def __init__(self, variables: Iterable[tuple[str, Any]]) -> None:
        self.found: dict[str, Generator] = {}
        self._known: list[Any] = []
        # By name: each generator that was made later, and its state when it was first seen.
        self._late: dict[str, tuple[Any, Any]] = {}
        level, seen = list(variables), set()
        for _ in range(DEPTH + 1):
            following: list[tuple[str, Any]] = []
            for name, value in level:
                if id(value) in seen:
                    continue
                seen.add(id(value))
                if generator := _as_generator(value):
                    # A global and a local variable may have the same name.
                    while name in self.found:
                        name += "'"
                    self.found[name] = generator
                    self._known.append(value)
                else:
                    following += ((f"{name}.{key}", it) for key, it in _children(value))
            level = following

    def read(self) -> Any:
        return tuple((name, it.read()) for name, it in self.found.items())

    def load(self, state: Any) -> None:
        for name, packed in state:
            if name in self.found:
                self.found[name].load(packed)

    def check_late(self, variables: Iterable[tuple[str, Any]]) -> None:
        """Call in two steps. Raises if a generator that is not saved has run on through them."""
        for name, value in variables:
            generator = _as_generator(value)
            if generator and not any(value is it for it in self._known):
                first, state = self._late.setdefault(name, (value, generator.read()))
                if first is value and state != generator.read():
                    raise NoRescue(
                        f"the random generator `{name}` must exist before protect is called"
                    )


def _as_generator(value: Any) -> Generator | None:
    # `isinstance` would wake a lazy proxy.
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        return TorchGenerator(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _PickledGenerator(value.getstate, value.setstate)
    if numpy and issubclass(kind, numpy.RandomState):
        return _PickledGenerator(lambda: value.get_state(legacy=False), value.set_state)
    if numpy and issubclass(kind, numpy.Generator):
        bits = value.bit_generator
        return _PickledGenerator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def _children(value: Any) -> Iterator[tuple[str | int, Any]]:
    kind = type(value)
    if kind in (list, tuple, dict):
        if len(value) <= WIDTH:
            items = list(value.items() if kind is dict else enumerate(value))
            yield from ((key, it) for key, it in items if type(key) in (str, int))
    elif not issubclass(kind, (type, ModuleType, FunctionType)):
        with suppress(Exception):
            yield from list(object.__getattribute__(value, "__dict__").items())

"""Reads and sets the global random generators.

They are read several times in each step, and most have not changed. So each is first compared with
its last state in the cheapest way that is exact.
"""

from __future__ import annotations

import ctypes
import random
import sys
from typing import Any, Protocol

import torch

from .layout import bytes_of

# NumPy's struct mt19937_state: 624 words and a position.
MT19937_BYTES = 625 * 4


class Generator(Protocol):
    def read(self) -> Any:
        """A value without tensors, which later draws do not change."""

    def load(self, state: Any) -> None: ...


def global_generators(device: Any) -> dict[str, Generator]:
    found: dict[str, Generator] = {
        "python": _Python(),
        "torch": TorchGenerator(torch.default_generator),
    }
    if "numpy" in sys.modules:
        found["numpy"] = _NumPy(sys.modules["numpy"])
    if device.type == "cuda":
        found["cuda"] = TorchGenerator(torch.cuda.default_generators[device.index])
    return found


class _Python:
    def read(self) -> Any:
        return random.getstate()

    def load(self, state: Any) -> None:
        random.setstate(state)


class TorchGenerator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def read(self) -> bytes:
        return bytes_of(self._generator.get_state())

    def load(self, state: bytes) -> None:
        self._generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class _NumPy:
    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy
        self._memory: bytes | None = None
        self._state: Any = None

    def read(self) -> Any:
        bits, memory = self._numpy.random.mtrand._rand._bit_generator, None
        if type(bits) is self._numpy.random.MT19937:
            memory = ctypes.string_at(bits.ctypes.state_address, MT19937_BYTES)
            if memory == self._memory:
                return self._state
        state = self._numpy.random.get_state(legacy=memory is not None)
        if isinstance(state, tuple):
            name, key, position, has_spare, spare = state
            state = name, key.tobytes(), position, has_spare, spare
            # A spare normal variate is used up without a change to that memory.
            memory = None if has_spare else memory
        self._memory, self._state = memory, state
        return state

    def load(self, state: Any) -> None:
        if isinstance(state, tuple):
            state = (state[0], self._numpy.frombuffer(state[1], self._numpy.uint32), *state[2:])
        self._numpy.random.set_state(state)
        self._memory = None

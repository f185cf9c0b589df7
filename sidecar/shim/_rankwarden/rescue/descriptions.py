"""Describes values as text that two processes can compare, and finds the objects that they hold."""

from __future__ import annotations

import numbers
import zlib
from collections import deque
from enum import Enum
from types import ModuleType
from typing import Any, Callable, Iterable, Iterator

import torch

from . import NoRescue
from .layout import as_bytes, local

# The most that is read at one time.
MAX_VALUES, MAX_BYTES = 1_000_000, 4 << 30
PIECE_BYTES = 256 << 10
_CONTAINERS = (list, tuple, dict, deque, set, frozenset)
_NO_HELPERS = (torch.nn.Module, torch.Tensor, Enum, type, ModuleType)
_WITHOUT_HELPERS = ("torch", "logging", "builtins", "threading", "rankwarden", "_rankwarden")

# Gives the bytes of a tensor from `as_bytes`, without waiting for the GPU.
Read = Callable[[Any], bytes]


class Descriptions:
    """For one moment: what several attributes share is read only once."""

    def __init__(self, device: Any, read: Read) -> None:
        self._device, self._read = device, read
        self._values = self._bytes = 0
        # By id. The value is kept, so that no other gets that id.
        self._known: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any) -> str:
        self._count(values=1)
        if value is None or isinstance(value, (numbers.Number, Enum, torch.dtype)):
            return str(value)
        if isinstance(value, (str, bytes)):
            return f"a string {_checksum(value)}"
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"
            self._known[id(value)] = value, self._of_object(value)
        return self._known[id(value)][1]

    def helpers(
        self, values: Iterable[tuple[str, Any]], is_wanted: Callable[[Any], bool] = bool
    ) -> dict[str, Any]:
        """The objects among and inside `values`, such as a config, each under its shortest name."""
        found, seen, waiting = {}, set(), deque(values)
        while waiting:
            name, value = waiting.popleft()
            if id(value) in seen:
                continue
            if issubclass(type(value), _CONTAINERS):
                parts = list(_items(value))
            elif _is_helper(value) and is_wanted(type(value)):
                found[name], parts = value, list(vars(value).items())
            else:
                continue
            seen.add(id(value))
            self._count(values=len(parts))
            waiting.extend((f"{name}.{key}", it) for key, it in parts)
        return found

    def _of_object(self, value: Any) -> str:
        kind = type(value).__name__
        if torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter):
            return f"a tensor {self._of_tensor(value)}"
        if kind == "ndarray" and not value.dtype.hasobject:
            self._count(size=value.nbytes)
            return f"an array {_checksum(value.shape, value.tobytes())}"
        if isinstance(value, _CONTAINERS):
            parts = list(map(self.of, _keys_and_values(value)))
            ordered = sorted(parts) if isinstance(value, (set, frozenset)) else parts
            return f"a {kind} of length {len(value)} {_checksum(ordered)}"
        return f"a {name_of(value) if callable(value) else kind}"

    def _of_tensor(self, tensor: Any) -> str:
        """One that cannot be read equals only itself."""
        try:
            part = local(tensor)
            if part.device.type == "cpu" or part.device == self._device:
                # With the gaps of a slice. A dense copy needs a kernel, and the GPU may be stuck.
                span = 1 + sum((size - 1) * it for size, it in zip(part.shape, part.stride()))
                data = as_bytes(part.as_strided((span if part.numel() else 0,), (1,)))
                self._count(size=len(data))
                starts = range(0, len(data), PIECE_BYTES)
                pieces = (zlib.crc32(self._read(data[at : at + PIECE_BYTES])) for at in starts)
                return _checksum(part.shape, part.dtype, *pieces)
        except (NoRescue, RuntimeError):
            self._count()
        return f"(at {id(tensor):#x})"

    def _count(self, values: int = 0, size: int = 0) -> None:
        self._values, self._bytes = self._values + values, self._bytes + size
        if self._values > MAX_VALUES or self._bytes > MAX_BYTES:
            raise NoRescue(
                f"the attributes outside `state_dict` hold over {MAX_VALUES:,} values or "
                f"{MAX_BYTES >> 30} GiB, which is too much to check"
            )


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _keys_and_values(container: Any) -> list[Any]:
    # The training thread may be changing it.
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    """A key of another type may be written differently in another process."""
    is_dict = isinstance(container, dict)
    items = list(container.items() if is_dict else enumerate(list(container)))
    return ((key if type(key) is str else at, it) for at, (key, it) in enumerate(items))


def _is_helper(value: Any) -> bool:
    # `isinstance` would wake a lazy proxy.
    kind = type(value)
    is_excluded = package_of(kind) in _WITHOUT_HELPERS or issubclass(kind, _NO_HELPERS)
    return not is_excluded and hasattr(value, "__dict__")


def _checksum(*parts: Any) -> str:
    total = 0
    for part in parts:
        total = zlib.crc32(part if isinstance(part, bytes) else ascii(part).encode(), total)
    return f"(checksum {total:08x})"

"""Describes what a model holds beside its `state_dict`, as text that two processes can compare."""

from __future__ import annotations

import numbers
import zlib
from collections import deque
from enum import Enum
from itertools import islice
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Tuple

import torch

from . import NoRescue
from .layout import Layout, as_bytes, local, persistent_buffers

# How deep, and how far into each container, values are followed.
DEPTH, WIDTH = 2, 64
# A tensor is read in pieces. Of one with more than 8 MiB, evenly spread pieces are read.
PIECE_BYTES, PIECES = 256 << 10, 32
ABSENT = "not set"
# The name of the value that lists all of an object's hooks.
HOOKS = "(hooks)"
_KINDS_OF_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
)
_NO_HELPERS = (torch.nn.Module, torch.Tensor, Enum, type)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))

# The name of a module, a helper or a parameter in the model, and that of its attribute.
Name = Tuple[str, str]
Values = Dict[Name, str]


class Attributes:
    """`read` gives the bytes of a tensor from `as_bytes`, without waiting for the GPU."""

    def __init__(self, layout: Layout, read: Callable[[Any], bytes]) -> None:
        self._layout, self._read = layout, read
        *wrappers, self._model = [layout.model, *layout.wrapped()]
        names = {id(it): name for name, it in self._model.named_parameters()}
        self._parameters = {names.get(id(it), str(n)): it for n, it in enumerate(layout.parameters)}
        self._around = {type(it).__name__: it for it in [*wrappers, layout.optimizer]}

    def modules(self) -> dict[str, Any]:
        """Without DDP, which changes its own attributes."""
        return {name: it for name, it in self._model.named_modules() if it is not self._layout.ddp}

    def helpers(self) -> dict[str, Any]:
        """The other objects that modules hold, such as a config. Each is under its first name."""
        found: dict[int, tuple[str, Any]] = {}
        for name, module in self.modules().items():
            for key, value in _own_values(module):
                if _is_helper(value):
                    found.setdefault(id(value), (f"{name}.{key}".lstrip("."), value))
        return dict(found.values())

    def flags(self, with_modes: bool) -> Values:
        modules = self.modules().items() if with_modes else ()
        modes = {(name, "training"): repr(it.training) for name, it in modules}
        grads = {(n, "requires_grad"): repr(it.requires_grad) for n, it in self._parameters.items()}
        return {**grads, **modes}

    def read(self, wait_for_gpu: bool = True) -> Values:
        """The modules' classes and non-persistent buffers, all plain attributes, and all hooks."""
        if wait_for_gpu and self._layout.device.type == "cuda":
            torch.cuda.synchronize(self._layout.device)
        modules = self.modules()
        with_hooks = {**self._around, **modules, **self._parameters}
        values = {(name, HOOKS): _hooks(it) for name, it in with_hooks.items()}
        for name, helper in self.helpers().items():
            values.update({(name, k): self._describe(it) for k, it in dict(vars(helper)).items()})
        return {**values, **self.read_modules(modules)}

    def read_modules(self, modules: Mapping[str, Any]) -> Values:
        """Only their own values. It does not wait for the GPU."""
        own = ((name, *it) for name, module in modules.items() for it in _own_values(module))
        return {(name, key): self._describe(value) for name, key, value in own}

    def read_buffers(self, module: Any) -> list[str]:
        """The persistent ones. Call `read` first, which waits for the GPU."""
        places = persistent_buffers(module.modules())
        return [self._describe(owner._buffers[name]) for owner, name in places]

    def _describe(self, value: Any, depth: int = DEPTH) -> str:
        if value is None or isinstance(value, (numbers.Number, Enum, torch.dtype)):
            return str(value)
        if isinstance(value, str):
            return f"a string {_checksum(value)}"
        kind = type(value).__name__
        if torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter):
            return f"a tensor {self._sample(value)}"
        if kind == "ndarray" and not value.dtype.hasobject:
            head = value.flat[: PIECES * PIECE_BYTES // max(value.itemsize, 1)]
            return f"an array {_checksum(value.shape, head.tobytes())}"
        if isinstance(value, (list, tuple, dict, deque, set)):
            items: Iterable[Any] = value.values() if isinstance(value, dict) else value
            first = list(islice(items, WIDTH)) if depth and not isinstance(value, set) else []
            parts = [self._describe(it, depth - 1) for it in first]
            return f"a {kind} of length {len(value)} {_checksum(parts)}"
        return f"a {_name_of(value) if callable(value) else kind}"

    def _sample(self, tensor: Any) -> str:
        """One that cannot be read equals only itself."""
        try:
            part = local(tensor)
            if part.device.type == "cpu" or part.device == self._layout.device:
                # With the gaps of a slice. A dense copy needs a kernel, and the GPU may be stuck.
                span = 1 + sum((size - 1) * it for size, it in zip(part.shape, part.stride()))
                data = as_bytes(part.as_strided((span if part.numel() else 0,), (1,)))
                starts = range(0, len(data), max(PIECE_BYTES, len(data) // PIECES))
                pieces = (zlib.crc32(self._read(data[at : at + PIECE_BYTES])) for at in starts)
                return _checksum(part.shape, part.dtype, *pieces)
        except (NoRescue, RuntimeError):
            pass
        return f"(at {id(tensor):#x})"


def changed(before: Values, after: Values) -> Values:
    values = {**dict.fromkeys(before, ABSENT), **after}
    return {name: it for name, it in values.items() if before.get(name, ABSENT) != it}


def _own_values(module: Any) -> Iterator[tuple[str, Any]]:
    # The training thread may be changing them.
    own, buffers = dict(vars(module)), dict(module._buffers)
    yield "__class__", type(module)
    yield from ((key, it) for key, it in own.items() if key not in _OF_EVERY_MODULE)
    yield from (it for it in buffers.items() if it[0] in module._non_persistent_buffers_set)


def _is_helper(value: Any) -> bool:
    is_foreign = str(type(value).__module__).split(".")[0] in ("torch", "logging", "builtins")
    return not is_foreign and not isinstance(value, _NO_HELPERS) and hasattr(value, "__dict__")


def _checksum(*parts: Any) -> str:
    total = 0
    for part in parts:
        total = zlib.crc32(part if isinstance(part, bytes) else ascii(part).encode(), total)
    return f"(checksum {total:08x})"


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _hooks(owner: Any) -> str:
    # A wrapper would look for a missing attribute in the module that it wraps.
    def find(kind: str) -> Any:
        return getattr(owner, kind, None) if torch.is_tensor(owner) else vars(owner).get(kind)

    hooks = [it for kind in map(find, _KINDS_OF_HOOKS) if kind for it in list(kind.values())]
    own = [it for it in hooks if not str(getattr(it, "__module__", "")).startswith("_rankwarden.")]
    return f"[{', '.join(map(_name_of, own))}]"

"""The optimizer's state for each parameter: large tensors, and small values that the host keeps."""

from __future__ import annotations

import weakref
from typing import Any, Dict, List, NamedTuple, Tuple

import torch

from . import NoRescue
from .layout import Layout, is_dtensor, local, memory_of


class Described(NamedTuple):
    """A tensor whose bytes are in the copy."""

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_on_host: bool
    is_dtensor: bool


class HostTensor(NamedTuple):
    """One that is on the CPU while its parameter is on a GPU, such as Adam's count of steps."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


# For each parameter, by key: one of those two, or a plain value.
Structure = List[Dict[Any, Any]]
_Slot = Tuple[Dict[Any, Any], Any]


class HostValues(NamedTuple):
    """What the host has set in one step. It changes them before the GPU has run that step."""

    slots: list[_Slot]
    values: list[Any]
    # Of one parameter. They show an optimizer that replaces its tensors at each step.
    tensors: list[weakref.ref[Any]]


class OptimizerState:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._slots: list[_Slot] = []
        self._sample: list[_Slot] = []
        self._views: list[tuple[Any, memoryview]] = []
        self._known = -1

    def host_values(self) -> HostValues:
        """Call after each step on a GPU."""
        state = self._layout.optimizer.state
        if self._known != (known := sum(map(len, state.values()))):
            slots = [(entry, key) for entry in state.values() for key in entry]
            self._slots = [(entry, key) for entry, key in slots if not _is_on_gpu(entry[key])]
            self._sample = [(entry, key) for entry, key in slots if _is_on_gpu(entry[key])][:4]
            self._views = [_viewed(entry[key]) for entry, key in self._slots]
            self._known = known
        values = [
            bytes(view) if entry[key] is tensor else _copy(entry[key])
            for (entry, key), (tensor, view) in zip(self._slots, self._views)
        ]
        return HostValues(self._slots, values, self._references())

    def _references(self) -> list[weakref.ref[Any]]:
        return [weakref.ref(entry[key]) for entry, key in self._sample]

    def describe(self, earlier: HostValues | None) -> tuple[Structure, list[Any]]:
        """Returns it with the tensors to copy. `earlier` is for a step that the host is past."""
        state, replaced = self._layout.optimizer.state, {}
        if earlier is not None:
            is_same = [a() is b() for a, b in zip(earlier.tensors, self._references())]
            if earlier.slots is not self._slots or not all(is_same):
                raise NoRescue("the optimizer had already replaced its state for a later step")
            places = ((id(entry), key) for entry, key in earlier.slots)
            replaced = dict(zip(places, earlier.values))
        structure: Structure = []
        tensors = list(self._layout.parameters)
        for parameter in self._layout.parameters:
            entry = state.get(parameter, {})
            structure.append({})
            for key, value in entry.items():
                old = replaced.get((id(entry), key), value)
                if torch.is_tensor(value) and isinstance(old, bytes):
                    old = HostTensor(_name(value.dtype), tuple(value.shape), old)
                elif torch.is_tensor(value):
                    tensors.append(value)
                    old = _describe(value, parameter)
                elif not isinstance(value, (int, float, bool, str, type(None))):
                    raise NoRescue(f"the optimizer keeps a {type(value).__name__} as {key!r}")
                structure[-1][key] = old
        return structure, tensors

    def allocate(self, structure: Structure) -> list[Any]:
        """Replaces the optimizer's state, and returns the tensors that a copy is to fill."""
        layout, state = self._layout, self._layout.optimizer.state
        state.clear()
        tensors = list(layout.parameters)
        for parameter, entry in zip(layout.parameters, structure):
            for key, value in entry.items():
                if isinstance(value, Described):
                    value = _allocate(value, parameter, layout.device)
                    tensors.append(value)
                elif isinstance(value, HostTensor):
                    dtype, data = getattr(torch, value.dtype), bytearray(value.data)
                    value = torch.frombuffer(data, dtype=dtype).reshape(value.shape).clone()
                state[parameter][key] = value
        return tensors


def _is_on_gpu(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.is_cuda)


def _viewed(value: Any) -> tuple[Any, memoryview]:
    """Reading through a view is many times as fast as any call of PyTorch."""
    if torch.is_tensor(value) and value.numel() > 16:
        raise NoRescue("the optimizer keeps its state on the CPU, and the parameters on a GPU")
    return (value, memory_of(value)) if torch.is_tensor(value) else (_viewed, memoryview(b""))


def _copy(value: Any) -> Any:
    return bytes(memory_of(value)) if torch.is_tensor(value) else value


def _name(dtype: Any) -> str:
    return str(dtype)[len("torch.") :]


def _describe(tensor: Any, parameter: Any) -> Described:
    part = local(tensor)
    if is_dtensor(tensor) and (tensor.shape, tensor.placements) != (
        parameter.shape,
        parameter.placements,
    ):
        raise NoRescue("the optimizer keeps a tensor that is sharded unlike its parameter")
    shape = tuple(part.shape), part.stride()
    return Described(_name(part.dtype), *shape, not part.is_cuda, is_dtensor(tensor))


def _allocate(described: Described, parameter: Any, device: Any) -> Any:
    dtype, device = getattr(torch, described.dtype), "cpu" if described.is_on_host else device
    part = torch.empty_strided(described.shape, described.stride, dtype=dtype, device=device)
    if not described.is_dtensor:
        return part
    from torch.distributed.tensor import DTensor

    place = parameter.device_mesh, parameter.placements
    return DTensor.from_local(part, *place, shape=parameter.shape, stride=parameter.stride())

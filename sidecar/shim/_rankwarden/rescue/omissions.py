"""Notices state that the loop changes, and that the script has left out of `extra`.

It looks at the script's variables that have `state_dict` and `load_state_dict`. It only reads their
attributes, because `state_dict` can have side effects, such as starting a data loader's workers.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from itertools import islice
from typing import Any, Callable, Iterable, Iterator, Mapping, MutableMapping

import torch

from . import NoRescue
from .layout import Layout, as_bytes, is_loader, persistent_buffers

# How deep, and how far into each container, attributes are followed.
DEPTH, WIDTH = 3, 64
SAMPLED_TENSORS, SAMPLE_BYTES = 8, 64

Read = Callable[[Any], bytes]


class Omissions:
    """`read` gives the bytes of a tensor from `as_bytes`."""

    def __init__(self, layout: Layout, extra: Mapping[str, Any], read: Read) -> None:
        model, optimizer = layout.model, layout.optimizer
        self._read, self._layout = read, layout
        self._trained = {id(it) for it in [*model.modules(), *layout.parameters, optimizer]}
        # FSDP2 swaps a module's parameters while it runs, so each module's are listed only once.
        self._parameters: MutableMapping[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()
        self._watched: list[tuple[str, weakref.ref[Any], list[Any]]] = []
        self._extra = list(extra.values())
        # Gives the end of the message about a variable.
        self.remedy: Callable[[str], str] = lambda _: ", and is not in `extra`"

    def watch(self, variables: Iterable[tuple[str, Any]]) -> None:
        """Call it again from time to time, for objects that the script makes later."""
        watched = [it for it in self._watched if it[1]() is not None]
        known = {id(reference()) for _, reference, _ in watched}
        known |= {id(part) for it in self._extra for part in self._parts(it)}
        for name, value in variables:
            is_new = id(value) not in known and id(value) not in self._trained
            if is_new and _is_stateful(value) and not self._is_wrapper(value):
                known.add(id(value))
                with suppress(TypeError, NoRescue):
                    watched.append((name, weakref.ref(value), self._describe(value)))
        self._watched = watched

    def check(self, with_loaders: bool) -> None:
        """A data loader counts only after the first step. Later, it may be one for evaluation."""
        for name, reference, before in self._watched:
            value = reference()
            if value is not None and (with_loaders or not is_loader(value)):
                if self._describe(value) != before:
                    raise NoRescue(f"`{name}` changes during training{self.remedy(name)}")

    def _is_wrapper(self, value: Any) -> bool:
        """Such as an object that gathers the model and the optimizer for a checkpoint."""
        layout, parts = self._layout, {id(it) for it in self._parts(value)}
        has_model = any(id(it) in parts for it in layout.model.modules())
        is_optimizer = isinstance(value, torch.optim.Optimizer)
        return id(layout.optimizer) in parts and (has_model or is_optimizer)

    def _parts(self, value: Any, depth: int = DEPTH) -> Iterator[Any]:
        yield value
        if not depth or id(value) in self._trained or isinstance(value, torch.nn.Module):
            return
        if isinstance(value, (list, tuple, dict)):
            children = value.values() if isinstance(value, dict) else value
        else:
            children = getattr(value, "__dict__", {}).values() if _is_stateful(value) else ()
        for child in list(islice(children, WIDTH)):
            yield from self._parts(child, depth - 1)

    def _describe(self, value: Any) -> list[Any]:
        plain, tensors = [], []
        for part in self._parts(value):
            if id(part) in self._trained:
                continue
            if isinstance(part, torch.nn.Module):
                tensors += self._tensors_of(part)
            elif torch.is_tensor(part):
                tensors.append(part)
            else:
                plain.append(repr(part) if isinstance(part, (int, float, str)) else type(part))
        own = [it for it in tensors if it.device.type in ("cpu", self._layout.device.type)]
        sampled = own[:: 1 + len(own) // SAMPLED_TENSORS]
        return plain + [self._read(as_bytes(it)[:SAMPLE_BYTES]) for it in sampled]

    def _tensors_of(self, module: Any) -> list[Any]:
        if module not in self._parameters:
            self._parameters[module] = list(map(weakref.ref, module.parameters()))
        tensors = [reference() for reference in self._parameters[module]]
        untrained = (it for it in module.modules() if id(it) not in self._trained)
        tensors += [part._buffers[name] for part, name in persistent_buffers(untrained)]
        return [it for it in tensors if it is not None and id(it) not in self._trained]


def _is_stateful(value: Any) -> bool:
    if not (hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")):
        return False
    # accelerate's data loaders have these methods, also when they keep no state.
    return bool(getattr(value, "__dict__", {}).get("use_stateful_dataloader", True))

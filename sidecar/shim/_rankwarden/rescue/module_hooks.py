"""Keeps rescue's hooks out of what the script makes from its model.

A pickled model with them would load only under rankwarden, and TorchScript cannot compile them.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from contextlib import contextmanager
from typing import Any, Callable, Iterator

import torch


class ModuleHooks:
    """`register` adds the hooks, and returns their handles."""

    def __init__(self, register: Callable[[], list[Any]]) -> None:
        self._register = register
        self._handles: list[Any] = []

    def add(self) -> None:
        self._handles = self._register()
        ours = {it.id for it in self._handles}
        # `pickle` and `copy.deepcopy` look for this method on the instance.
        for hooks in self._dictionaries():
            hooks.__reduce_ex__ = functools.partial(_reduce_without, ours, hooks)

    def remove(self) -> None:
        for hooks in self._dictionaries():
            vars(hooks).pop("__reduce_ex__", None)
        while self._handles:
            self._handles.pop().remove()

    @contextmanager
    def removed(self) -> Iterator[None]:
        were_added = bool(self._handles)
        self.remove()
        try:
            yield
        finally:
            if were_added:
                self.add()

    def _dictionaries(self) -> list[Any]:
        found = (ref() for it in self._handles for ref in (it.hooks_dict_ref, *it.extra_dict_ref))
        return [it for it in found if it is not None]


def _reduce_without(ours: set[int], hooks: Any, _protocol: int) -> tuple[Any, ...]:
    others = [(key, it) for key, it in hooks.items() if key not in ours]
    return OrderedDict, (), None, None, iter(others)


def intercept_scripting(current: Callable[[], ModuleHooks | None]) -> None:
    """Makes `torch.jit.script` run without the hooks of `current()`. PyTorch 2.16 lacks it."""
    if not hasattr(torch.jit, "script"):
        return
    create = torch.jit._recursive.create_script_module

    @functools.wraps(create)
    def create_without_hooks(*args: Any, **kwargs: Any) -> Any:
        if (hooks := current()) is None:
            return create(*args, **kwargs)
        with hooks.removed():
            return create(*args, **kwargs)

    torch.jit._recursive.create_script_module = create_without_hooks

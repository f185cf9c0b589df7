"""Describes what a model holds beside its `state_dict`, as text that two processes can compare."""

from __future__ import annotations

from typing import Any, Dict, Iterator, Mapping, Tuple

import torch

from .descriptions import Descriptions, Read, name_of
from .layout import Layout, persistent_buffers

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
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))

# The name of a module, a helper or a parameter in the model, and that of its attribute.
Name = Tuple[str, str]
Values = Dict[Name, str]


class Attributes:
    def __init__(self, layout: Layout, read: Read) -> None:
        self._layout, self._read = layout, read
        *wrappers, self._model = [layout.model, *layout.wrapped()]
        names = {id(it): name for name, it in self._model.named_parameters()}
        self._parameters = {names.get(id(it), str(n)): it for n, it in enumerate(layout.parameters)}
        self._around = {type(it).__name__: it for it in [*wrappers, layout.optimizer]}

    def modules(self) -> dict[str, Any]:
        """Without DDP, which changes its own attributes."""
        return {name: it for name, it in self._model.named_modules() if it is not self._layout.ddp}

    def helpers(self) -> dict[str, Any]:
        """The other objects that modules hold, such as a config."""
        values = ((f"{name}.{key}".lstrip("."), it) for name, key, it in _of_all(self.modules()))
        return self._descriptions().helpers(values)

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
        describe = self._descriptions().of
        for name, helper in self.helpers().items():
            values.update({(name, key): describe(it) for key, it in dict(vars(helper)).items()})
        return {**values, **self.read_modules(modules)}

    def read_modules(self, modules: Mapping[str, Any]) -> Values:
        """Only their own values. It does not wait for the GPU."""
        describe = self._descriptions().of
        return {(name, key): describe(value) for name, key, value in _of_all(modules)}

    def read_buffers(self, module: Any) -> list[str]:
        """The persistent ones. Call `read` first, which waits for the GPU."""
        places, describe = persistent_buffers(module.modules()), self._descriptions().of
        return [describe(owner._buffers[name]) for owner, name in places]

    def _descriptions(self) -> Descriptions:
        return Descriptions(self._layout.device, self._read)


def changed(before: Values, after: Values) -> Values:
    values = {**dict.fromkeys(before, ABSENT), **after}
    return {name: it for name, it in values.items() if before.get(name, ABSENT) != it}


def _own_values(module: Any) -> Iterator[tuple[str, Any]]:
    # The training thread may be changing them.
    own, buffers = dict(vars(module)), dict(module._buffers)
    yield "__class__", type(module)
    yield from ((key, it) for key, it in own.items() if key not in _OF_EVERY_MODULE)
    yield from (it for it in buffers.items() if it[0] in module._non_persistent_buffers_set)


def _of_all(modules: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    return ((name, *it) for name, module in modules.items() for it in _own_values(module))


def _hooks(owner: Any) -> str:
    # A wrapper would look for a missing attribute in the module that it wraps.
    def find(kind: str) -> Any:
        return getattr(owner, kind, None) if torch.is_tensor(owner) else vars(owner).get(kind)

    hooks = [it for kind in map(find, _KINDS_OF_HOOKS) if kind for it in list(kind.values())]
    own = [it for it in hooks if not str(getattr(it, "__module__", "")).startswith("_rankwarden.")]
    return f"[{', '.join(map(name_of, own))}]"

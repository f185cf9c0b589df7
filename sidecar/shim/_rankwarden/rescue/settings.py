"""Notices a setting of the model that the script has changed, and does not set again on resuming.

Settings are `requires_grad`, and the modules' public floats and booleans, such as `training`.
Reading them in each step would be slow. So they are read for a copy, and are checked, not restored.
"""

from __future__ import annotations

from typing import Any, Dict

from . import NoRescue
from .layout import Layout

# As text, by their names in the model.
Values = Dict[str, str]


class Settings:
    def __init__(self, layout: Layout) -> None:
        model = [layout.model, *layout.wrapped()][-1]
        names = {id(it): name for name, it in model.named_parameters()}
        self._parameters = {
            f"{names.get(id(it), number)}.requires_grad": it
            for number, it in enumerate(layout.parameters)
        }
        # DDP changes its own attributes.
        modules = {name: it for name, it in model.named_modules() if it is not layout.ddp}
        self._modules = {f"{name}.training".lstrip("."): it for name, it in modules.items()}
        self._places = {
            f"{name}.{key}".lstrip("."): (vars(module), key)
            for name, module in modules.items()
            for key, value in vars(module).items()
            if isinstance(value, (float, bool)) and key != "training" and not key.startswith("_")
        }
        self._at_protect = self._attributes()
        self._expected: Values = {}
        self._before_forward: Values | None = None

    def expect(self, saved: Values) -> None:
        """Call after a restore. An attribute that it has changed is kept by an item of `extra`."""
        restored = self._changed_since(self._at_protect)
        self._expected = {name: it for name, it in saved.items() if name not in restored}

    def before_first_forward(self) -> None:
        self._before_forward = self._attributes()
        now = {**self._requires_grad(), **self._modes(), **self._before_forward}
        for name, value in self._expected.items():
            if now.get(name, value) != value:
                raise NoRescue(
                    f"the model's `{name}` was {value}, and is {now[name]} after the rescue; set "
                    "it from the step number before each step, or keep it in `extra`"
                )

    def after_forward(self) -> None:
        """What the model sets by itself, such as a statistic or a cache's flag, is no setting."""
        if self._before_forward is not None:
            own, self._before_forward = self._changed_since(self._before_forward), None
            self._places = {name: it for name, it in self._places.items() if name not in own}

    def read(self, is_evaluating: bool) -> Values:
        """An attribute that has not changed is left out, because it may differ between ranks."""
        modes = {} if is_evaluating else self._modes()
        return {**self._requires_grad(), **modes, **self._changed_since(self._at_protect)}

    def _modes(self) -> Values:
        return {name: repr(it.training) for name, it in self._modules.items()}

    def _requires_grad(self) -> Values:
        return {name: repr(it.requires_grad) for name, it in self._parameters.items()}

    def _attributes(self) -> Values:
        return {name: _text(place.get(key)) for name, (place, key) in self._places.items()}

    def _changed_since(self, earlier: Values) -> Values:
        return {name: it for name, it in self._attributes().items() if it != earlier[name]}


def _text(value: Any) -> str:
    """NaN then equals itself. A tensor is not read, because its GPU may be stuck."""
    if isinstance(value, float):
        return repr(float(value))
    return repr(value) if isinstance(value, int) else f"a {type(value).__name__}"

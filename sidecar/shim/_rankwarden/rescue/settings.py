"""Follows the parts of the model's state that no `state_dict` holds.

Those are `requires_grad`, the modules' modes, their plain attributes and their hooks. Reading them
in each step would be slow, and some cannot be restored. So they are read for a copy, and are
checked around the first forward pass after it.

A module outside the model, such as a loss, runs too late for that check. Its attributes must stay
as the first step has left them.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping

import torch

from . import NoRescue
from .attributes import ABSENT, Attributes, Values, changed
from .layout import Layout
from .settings_check import Origin, Saved, SettingsCheck


class Settings:
    def __init__(
        self,
        layout: Layout,
        read: Callable[[Any], bytes],
        variables: Iterable[tuple[str, Any]],
        extra: Mapping[str, Any],
    ) -> None:
        self._layout, self._attributes = layout, Attributes(layout, read)
        kept = set(map(id, [*layout.model.modules(), *filter(_saves_itself, extra.values())]))
        self._losses = {n: it for n, it in variables if id(it) not in kept and _may_be_loss(it)}
        self._of_losses: Values | None = None
        self._at_protect = self._latest = self._attributes.read()
        self._forwards = 0
        # What the first forward pass has set, and those of its values that the second has kept.
        self._set_by_forward: Values = {}
        self._kept: Values = {}
        self._check: SettingsCheck | None = None

    @property
    def is_check_pending(self) -> bool:
        return self._check is not None

    def read(self, is_evaluating: bool) -> Saved:
        """An attribute that has not changed is left out, because it may differ between ranks."""
        self._check_losses()
        now = self._attributes.read(wait_for_gpu=False)
        values = {**self._attributes.flags(not is_evaluating), **changed(self._at_protect, now)}
        saved = {name: (it, Origin.OTHER) for name, it in values.items()}
        for name in self._set_by_forward:
            value = now.get(name, ABSENT)
            is_kept = self._kept.get(name) == value
            saved[name] = value, Origin.FIRST_FORWARD if is_kept else Origin.EACH_FORWARD
        return saved

    def _check_losses(self) -> None:
        if self._of_losses is None:
            return
        if names := changed(self._of_losses, self._attributes.read_modules(self._losses)):
            loss, key = min(names)
            raise NoRescue(
                f"`{loss}.{key}` changes during training; keep it in a persistent buffer, and put "
                f"`{loss}` in `extra`"
            )

    def expect(self, saved: Saved) -> None:
        """Call after a restore. An attribute that it has changed is kept by an item of `extra`."""
        restored = changed(self._at_protect, self._attributes.read())
        expected = {name: it for name, it in saved.items() if name not in restored}
        self._check = SettingsCheck(self._layout, self._attributes, expected)

    def before_first_forward(self) -> None:
        self._latest = self._attributes.read()
        if self._check:
            self._check.before_forward(self._latest)

    def after_forward(self) -> None:
        self._forwards += 1
        if self._forwards == 1:
            before, self._latest = self._latest, self._attributes.read()
            self._set_by_forward = changed(before, self._latest)
            if self._check:
                self._check.after_forward(before, self._latest)
                self._check = None
        elif self._forwards == 2 and (self._set_by_forward or self._losses):
            again = changed(self._latest, self._attributes.read())
            self._kept = {n: it for n, it in self._set_by_forward.items() if n not in again}
            self._of_losses = self._attributes.read_modules(self._losses)

    def close(self) -> None:
        if self._check:
            self._check.close()


def _may_be_loss(value: Any) -> bool:
    """A metric, which has `compute`, does not affect training."""
    is_module = isinstance(value, torch.nn.Module) and not hasattr(value, "compute")
    return is_module and next(value.parameters(), None) is None


def _saves_itself(value: Any) -> bool:
    """Whether its `state_dict` may hold more than parameters and buffers."""
    methods = ("state_dict", "get_extra_state")
    return any(getattr(type(value), it, None) is not getattr(torch.nn.Module, it) for it in methods)

"""Runs a rescued step once more, so that an evaluation or a checkpoint after it is not skipped.

The weights of the step before are gone. So the script runs the step on the rescued weights, the
optimizer is given no parameters to update, and the small state is then set to what it had been.
Only the step's loss and gradients differ from the first time.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import NoRescue
from .layout import is_scaler
from .probe import Probe
from .small_state import SmallState, may_be_scheduler, unpack
from .timeline import EXTRA, NEXT, Record, Values, changed_after_step


class RepeatedStep:
    """`stepped` is the small state right after that step's `optimizer.step`."""

    def __init__(self, optimizer: Any, state: SmallState, probe: Probe, stepped: Values) -> None:
        self._optimizer, self._state, self._stepped = optimizer, state, stepped
        self._probe, self._weights = probe, probe.current().clone()
        self._hidden: list[Any] = []
        self._is_over = False
        self._optimizer.register_step_pre_hook(self._hide_parameters)
        self._optimizer.register_step_post_hook(self._show_parameters)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hide_parameters(self, *_: Any) -> None:
        if not self._is_over and not self._hidden:
            for group in self._optimizer.param_groups:
                self._hidden.append(group["params"])
                group["params"] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _show_parameters(self, *_: Any) -> None:
        for group, parameters in zip(self._optimizer.param_groups, self._hidden):
            group["params"] = parameters
        self._hidden = []

    def after_optimizer(self) -> None:
        self._show_parameters()
        self._is_over = True
        if not torch.equal(self._probe.current(), self._weights):
            raise NoRescue("the weights changed while the rescued step was repeated")

    def finish(self) -> None:
        self._state.load_changed(self._stepped)


def check_independent_of_loss(state: SmallState, before: Record, inputs: set[str]) -> None:
    """Raises if the script may store the loss after a step, as it did in the step `before`."""
    regular = changed_after_step(before) - inputs
    for key, value in state.extra.items():
        if isinstance(value, torch.optim.lr_scheduler.ReduceLROnPlateau):
            may_depend = True
        elif may_be_scheduler(value) or is_scaler(value) or _is_model(value):
            may_depend = False
        elif (name := f"{EXTRA}{key}") in regular:
            may_depend = any(map(_may_be_loss, tree_leaves(unpack(before[NEXT][1][name], None))))
        else:
            may_depend = False
        if may_depend:
            raise NoRescue(f"extra[{key!r}] may depend on the loss")


def _is_model(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None


def _may_be_loss(value: Any) -> bool:
    if torch.is_tensor(value):
        return bool(value.is_floating_point())
    return not isinstance(value, (int, str, bytes, type(None)))

"""Gives a new DDP the gradient buckets that the old one had.

DDP rebuilds its buckets after its first step, in the order in which gradients arrived. With three
ranks or more, a gradient's place in its bucket decides the order of its sum, and so its last bit.
"""

from __future__ import annotations

from typing import Any

import torch

from .layout import Layout, world_size


class GradientOrder:
    """Notes that order in the first step, as indices of the optimizer's parameters."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._seen: dict[int, None] = {}
        self._hooks: list[Any] = []
        ddp = layout.ddp
        self._matters = (
            world_size() > 2 and ddp and not (ddp.find_unused_parameters or ddp.static_graph)
        )

    @property
    def indices(self) -> list[int]:
        return list(self._seen)

    def start(self) -> None:
        if not self._matters or self._seen:
            return
        for index, parameter in enumerate(self._layout.parameters):
            if parameter.requires_grad:
                self._hooks.append(parameter.register_post_accumulate_grad_hook(self._note(index)))

    def _note(self, index: int) -> Any:
        return lambda _: self._seen.setdefault(index)

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def replay(self, indices: list[int]) -> None:
        """Reduces zeros in that order. All ranks must call it."""
        parameters, ddp = self._layout.parameters, self._layout.ddp
        trained = [index for index, it in enumerate(parameters) if it.requires_grad]
        if not self._matters or sorted(indices) != trained:
            return
        self._seen = dict.fromkeys(indices)
        if ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets():
            return
        ddp.reducer.prepare_for_backward([])
        for parameter in (parameters[index] for index in indices):
            torch.autograd.backward(parameter, torch.zeros_like(parameter))
        for parameter in parameters:
            parameter.grad = None

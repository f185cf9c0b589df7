"""Tells a training forward pass from an evaluation that uses neither `no_grad` nor `eval`.

A call site is the whole Python stack at a call of the model. It counts as training once a backward
pass has gone through its output.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


class CallSites:
    def __init__(self) -> None:
        self._training: set[int] = set()
        self._last = 0

    def enter(self) -> bool:
        """Returns whether this forward pass comes from a site that is known to train."""
        frame: FrameType | None = sys._getframe(1)
        lines = []
        while frame:
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        self._last = hash(tuple(lines))
        return self._last in self._training

    def leave(self, output: Any) -> None:
        if (site := self._last) not in self._training:
            for tensor in tree_leaves(output):
                if torch.is_tensor(tensor) and tensor.grad_fn:
                    tensor.register_hook(lambda _: self._training.add(site))

    def before_step(self) -> None:
        """The last forward pass of a step has trained, even if its output hides its tensors."""
        self._training.add(self._last)

"""Keeps track of NCCL aborts, which make a queued optimizer step run on garbage gradients."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, Callable

import torch.distributed as dist

from ..groups import ERROR_HANDLING
from ..timeouts import backends_of
from .layout import world_size

# With these settings, PyTorch ends the process on an error, or does nothing.
NEVER_ABORTS = ("0", "3")


class Aborts:
    def __init__(self, is_on_gpu: bool) -> None:
        groups = list(dist.distributed_c10d._world.pg_map) if world_size() > 1 else []
        backends = [it for group in groups for it in backends_of(group)] if is_on_gpu else []
        self._backends = [it for it in backends if "gloo" not in it.name()]
        mode = os.environ.get(ERROR_HANDLING, os.environ.get("NCCL_ASYNC_ERROR_HANDLING", "3"))
        names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
        is_blocking = any(os.environ.get(name, "0") != "0" for name in names)
        self._is_possible = mode not in NEVER_ABORTS or is_blocking
        self._hooked: list[Any] = []
        self._trusted = 0

    def is_trusted(self, step: int) -> bool:
        """Call with a step that the GPU has finished, and often. PyTorch sets the error first."""
        if step > self._trusted and not (
            self._is_possible and any(map(_has_error, self._backends))
        ):
            self._trusted = step
        return step <= self._trusted

    def call_before_exit(self, hook: Callable[[], None]) -> None:
        """The backend of PyTorch 2.15 ends the process at once. Earlier ones wait for a minute."""
        for backend in self._backends:
            with suppress(AttributeError, RuntimeError):
                backend.register_abort_hook(id(self), hook)
                self._hooked.append(backend)

    def close(self) -> None:
        while self._hooked:
            self._hooked.pop().unregister_abort_hook(id(self))
        self._backends = []


def _has_error(backend: Any) -> bool:
    """A backend that cannot tell counts as failed."""
    try:
        return bool(backend.get_error().name != "SUCCESS")
    except (AttributeError, RuntimeError):
        return True

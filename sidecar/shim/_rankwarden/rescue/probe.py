"""Samples a few bytes of the weights, to notice changes outside the optimizer."""

from __future__ import annotations

from itertools import cycle
from typing import Any

import torch

from .layout import Layout, as_bytes, bytes_of

PROBE_BYTES = 64
# A sample's buffer is used again after so many more. CUDA queues far fewer steps than that.
BUFFERS = 1024


class Probe:
    def __init__(self, layout: Layout) -> None:
        self._parameter = max(
            layout.parameters, key=lambda it: it.requires_grad * len(as_bytes(it))
        )
        self._source = self.current()
        is_gpu, size = layout.device.type == "cuda", len(self._source)
        memory = torch.empty(BUFFERS, size, dtype=torch.uint8, device="cpu", pin_memory=is_gpu)
        self._buffers = cycle(memory.unbind()) if is_gpu else None

    def current(self) -> Any:
        """The sampled part of the weights, on their device."""
        return as_bytes(self._parameter)[:PROBE_BYTES]

    def sample(self) -> Any:
        """Does not wait for the GPU. `read` gives its bytes once the GPU has come to this point."""
        part = getattr(self._parameter, "_local_tensor", self._parameter)
        if part.data_ptr() != self._source.data_ptr():
            self._source = self.current()
        if self._buffers is None:
            return bytes_of(self._source)
        return next(self._buffers).copy_(self._source, non_blocking=True)

    @staticmethod
    def read(sample: Any) -> bytes:
        return sample if isinstance(sample, bytes) else bytes_of(sample)


def sample_all(layout: Layout) -> list[bytes]:
    """A few bytes from all over each parameter and each tensor of its state. Waits for the GPU."""
    state = (it for entry in layout.optimizer.state.values() for it in entry.values())
    by_device: dict[Any, list[Any]] = {}
    for data in map(as_bytes, filter(torch.is_tensor, [*layout.parameters, *state])):
        # An odd stride meets every byte of an element.
        by_device.setdefault(data.device, []).append(data[:: len(data) // PROBE_BYTES | 1])
    return [bytes_of(torch.cat(parts).cpu()) for parts in by_device.values()]

"""Reads the timeouts that a program has given its process groups."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import timedelta
    from typing import Any

SWITCHED_OFF = 2**64 - 1


class Timeouts:
    def __init__(self) -> None:
        # A backend's options follow later changes, and are safe to read from another thread.
        self._groups: list[tuple[dict[str, Any], Any]] = []
        self._longest_given = 0
        self._extension = 0

    def note_given(self, timeout: timedelta) -> None:
        """Takes the timeout of a group that is being built."""
        self._longest_given = max(self._longest_given, _millis(timeout))

    def extend(self, extension: timedelta) -> None:
        """PyTorch takes such an extension back after a collective. This keeps it, to be safe."""
        self._extension += _millis(extension)

    def forget_groups(self) -> None:
        self._groups = []

    def add(self, group: Any) -> None:
        for backend in backends_of(group):
            is_gloo = "gloo" in backend.name()
            place = {"size": group.size(), "rank": group.rank(), "is_gloo": is_gloo}
            place["is_catchable"] = is_gloo or _setting("BLOCKING_WAIT") not in (None, "0")
            place["is_off"] = not place["is_catchable"] and _setting("ASYNC_ERROR_HANDLING") == "0"
            try:
                options = backend.options
                _millis(options._timeout)
            except Exception:  # not every backend shows them
                options = None
            self._groups.append((place, options))

    def read(self) -> dict[str, Any]:
        groups, longest = [], self._longest_given
        for place, options in self._groups:
            millis = _millis(options._timeout) if options else self._longest_given
            millis += self._extension
            longest = max(longest, millis)
            groups.append(dict(place, millis=SWITCHED_OFF if place["is_off"] else millis))
        return {"timeouts": groups, "longest_timeout": longest or None}


def backends_of(group: Any) -> list[Any]:
    backends = (group._get_backend(device) for device in group._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def _setting(name: str) -> str | None:
    return os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}"))


def _millis(timeout: timedelta) -> int:
    return max(0, int(timeout.total_seconds() * 1000))

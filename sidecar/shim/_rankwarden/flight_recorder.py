"""Reads PyTorch's flight recorders from inside the rank. Gloo and NCCL each have their own.

A recorder's counters take microseconds to read. A dump of its entries holds the GIL for tens of
milliseconds, so one is taken only when no collective has begun or ended for a while, and at exit.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

TICKS_BEFORE_DUMP = 12
# PyTorch's watchdog looks for finished operations ten times a second.
WATCHDOG_SECONDS = 0.3
# PyTorch reads the first of each pair from 2.8 on, and then warns about the second.
RENAMED = {
    "TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_DUMP_TEMP_FILE": "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
}


def torch_is_before(major: int, minor: int) -> bool:
    import torch.version

    return tuple(map(int, torch.version.__version__.split(".")[:2])) < (major, minor)


def switch_on() -> None:
    """Gives an older PyTorch the settings under the names that it knows."""
    for new, old in RENAMED.items():
        if new in os.environ and torch_is_before(2, 8):
            os.environ.setdefault(old, os.environ[new])


def _is_on() -> bool:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    return size is not None and int(size) > 0


def find(backend: Any) -> tuple[str, Callable[..., bytes], Callable[[], bytes]] | None:
    """The kind of a backend's recorder, and its functions that dump JSON and a pickle."""
    from functools import partial

    import torch

    c10d, name = torch._C._distributed_c10d, backend.name()
    if not _is_on():
        return None
    if "gloo" in name and hasattr(c10d, "_dump_fr_trace_json"):
        return "gloo", c10d._dump_fr_trace_json, c10d._dump_fr_trace
    if name == "nccl" and hasattr(c10d, "_dump_nccl_trace_json"):
        return "nccl", c10d._dump_nccl_trace_json, c10d._dump_nccl_trace
    if name.startswith("nccl"):
        dumps = (c10d._dump_fr_trace_json, c10d._dump_fr_trace)
        return "nccl", partial(dumps[0], backend=name), partial(dumps[1], backend=name)
    return None


class Recorder:
    def __init__(self, as_json: Callable[..., bytes], as_pickle: Callable[[], bytes]) -> None:
        self.as_json, self.as_pickle = as_json, as_pickle
        # By name.
        self.groups: dict[str, dict[str, Any]] = {}
        self.changes = self.operations = self.first_record = 0
        self.is_dumped = False
        self.may_dump = True
        self._status: object = None
        self._still_ticks = 0

    def add(self, name: str, group: Any) -> None:
        # A name that comes back belongs to a new group, whose numbers start again, while the ring
        # still holds the old one's. The two cannot be told apart.
        self.groups[name] = {
            "name": name,
            "description": getattr(group, "group_desc", ""),
            "size": group.size(),
            "rank": group.rank(),
            "is_unreliable": name in self.groups,
        }

    def begin_world(self) -> None:
        """After `destroy_process_group`, names and numbers start again, but the ring goes on."""
        import json

        entries = (
            json.loads(self.as_json()).get("entries") if self.groups and self.may_dump else None
        )
        if entries:
            self.first_record = entries[-1]["record_id"] + 1
        self.groups.clear()
        self.is_dumped, self._status = False, None

    def poll(self, exchanges: int) -> bool:
        """Whether a dump is due. `exchanges` counts the sends and receives that it does not."""
        status = self.as_json(False, False)
        if (status, exchanges) == self._status:
            self._still_ticks += 1
        else:
            self._status, self._still_ticks, self.is_dumped = (status, exchanges), 0, False
            self.changes += 1
            enqueued = sum(max(0, last) for last, _ in _counters(status))
            self.operations = enqueued + exchanges
        return self._still_ticks >= TICKS_BEFORE_DUMP and not self.is_dumped

    def note_destroying(self, *, is_live: bool) -> None:
        """A dump queries the CUDA events of unfinished operations, which go with their group."""
        from time import monotonic, sleep

        end = monotonic() + (WATCHDOG_SECONDS if is_live else 0)
        while not (has_finished := self.has_finished_all()) and monotonic() < end:
            sleep(0.02)
        self.may_dump &= has_finished

    def has_finished_all(self) -> bool:
        return all(last == done for last, done in _counters(self.as_json(False, False)))


def _counters(status: bytes) -> list[tuple[int, int]]:
    """The numbers of each group's last enqueued and last completed operation."""
    import json

    groups = json.loads(status).get("pg_status", {}).values()
    return [
        (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
        for group in groups
    ]

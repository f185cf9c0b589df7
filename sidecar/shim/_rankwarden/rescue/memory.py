"""How much memory a copy may take. It is in a tmpfs, so the container's limit applies."""

from __future__ import annotations

import os
import time
from collections import deque
from pathlib import Path
from typing import Iterator

# This share of each limit stays free.
RESERVE = 0.1
SAMPLE_SECONDS = 5.0
# The limit, the usage and the part of it that the kernel can take back, for cgroup v2 and v1.
FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def room(folder: Path, root: Path = Path("/")) -> int:
    """The bytes that may still be written to `folder`."""
    disk, machine = os.statvfs(folder), _numbers(root / "proc/meminfo")
    free = [disk.f_bavail * disk.f_frsize - RESERVE * disk.f_blocks * disk.f_frsize]
    free.append(1024 * (machine["MemAvailable:"] - RESERVE * machine["MemTotal:"]))
    free += [(1 - RESERVE) * limit - used for limit, used in _cgroups(root)]
    return max(0, int(min(free)))


class RoomInTraining:
    """A dead rank's memory is free only until the next attempt, which runs beside the copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The last one may have been taken just after a rank died.
        self.samples: deque[int] = deque(maxlen=2)
        self._step, self._due = -1, 0.0

    def sample(self, finished_step: int) -> None:
        if finished_step != self._step and time.monotonic() >= self._due:
            self._step, self._due = finished_step, time.monotonic() + SAMPLE_SECONDS
            self.samples.append(room(self._folder))


def start_up_peak(root: Path = Path("/")) -> int:
    """How much more this process has once used. Its successor will again, while the copy exists."""
    status = _numbers(root / "proc/self/status")
    return 1024 * max(0, status.get("VmHWM:", 0) - status.get("VmRSS:", 0))


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the usage of this process's cgroup, and of those above it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        kind = "memory" if "memory" in controllers.split(",") else controllers
        if kind not in FILES:
            continue
        (limit, usage, reclaimable), parts = FILES[kind], Path(path).parts[1:]
        for depth in range(len(parts) + 1):
            folder = root.joinpath("sys/fs/cgroup", kind, *parts[:depth])
            try:
                most, used = (int((folder / name).read_text()) for name in (limit, usage))
                yield most, used - _numbers(folder / "memory.stat").get(reclaimable, 0)
            except (OSError, ValueError):  # not visible from here, or "max"
                continue


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}

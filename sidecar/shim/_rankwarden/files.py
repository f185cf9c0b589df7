"""Writes to the rank's folder and to /proc."""

from __future__ import annotations

import os

from .hooks import quietly

RANK_DIR = "RANKWARDEN_RANK_DIR"
# Set in an attached pod.
SHIM = "RANKWARDEN_SHIM"


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)


def name_thread(name: str) -> None:
    quietly(lambda: _write("/proc/thread-self/comm", name.encode()))


def replace(path: str, data: bytes) -> None:
    _write(path + ".new", data)
    os.replace(path + ".new", path)

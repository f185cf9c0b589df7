"""Two facts about any Python process of a rank, each shown by an empty file in the rank's folder:

- `PID.debugger`: it is at a debugger's prompt, or a debugger can attach to it at any time.
- `PID.wrote`: it has written files since it joined the job, so it may have saved a checkpoint.
"""

from __future__ import annotations

import os

from .hooks import after, before

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# debugpy and PyCharm load the first only when they begin to listen or connect.
DEBUGGERS = ("pydevd", "pudb.debugger")

_written_before: int | None = None


def _path(kind: str) -> str:
    return os.path.join(os.environ["RANKWARDEN_RANK_DIR"], f"{os.getpid()}.{kind}")


def _mark(kind: str) -> None:
    os.close(os.open(_path(kind), os.O_WRONLY | os.O_CREAT, 0o644))


def note_debugger(is_inside: bool) -> None:
    try:
        _mark("debugger") if is_inside else os.unlink(_path("debugger"))
    except (KeyError, OSError):
        pass


def watch_pdb(pdb: Any) -> None:
    """pdb, and those built on it, call `setup` before a prompt and `forget` after it."""
    after(pdb.Pdb, "setup", lambda *_, **__: note_debugger(True))
    before(pdb.Pdb, "forget", lambda *_, **__: note_debugger(False))


def count_writes_from_now() -> None:
    global _written_before
    _written_before = _written()


def note_writes() -> None:
    global _written_before
    if _written_before is not None and _written() > _written_before:
        _mark("wrote")
        _written_before = None


def _written() -> int:
    with open("/proc/self/io", "rb") as counters:
        return int(counters.read().split(b"\nwrite_bytes:")[1].split()[0])

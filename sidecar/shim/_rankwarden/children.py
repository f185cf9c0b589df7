"""Runs in the parent of ranks that register themselves, as under `mp.spawn` or Lightning.

Only the parent learns which signal has killed a rank, and only it knows which ranks it has
terminated itself. It adds both to their records.
"""

from __future__ import annotations

import os

from . import registry
from .hooks import before, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch_popen(subprocess: Any) -> None:
    import atexit

    _note_exit_after(subprocess.Popen, "_handle_exitstatus")
    before(subprocess.Popen, "send_signal", _note_signal)
    atexit.register(quietly, _note_unreaped)


def watch_multiprocessing(popen_fork: Any) -> None:
    _note_exit_after(popen_fork.Popen, "poll")
    before(popen_fork.Popen, "_send_signal", _note_signal)


def watch_forkserver(popen_forkserver: Any) -> None:
    _note_exit_after(popen_forkserver.Popen, "poll")


def _note_exit_after(popen: Any, name: str) -> None:
    method = getattr(popen, name)

    def call_and_note(child: Any, *args: Any, **kwargs: Any) -> Any:
        was_running = child.returncode is None
        result = method(child, *args, **kwargs)
        if was_running:
            quietly(lambda: _note_exit(child.pid, child.returncode))
        return result

    setattr(popen, name, call_and_note)


def _note_exit(pid: int, returncode: int | None) -> None:
    if returncode is not None:
        registry.note_about(pid, "exited", exit=registry.exit_of(returncode))


def _note_signal(child: Any, sig: int) -> None:
    if child.returncode is None:
        _note_exit(child.pid, registry.peek_returncode(child.pid))
        registry.note_about(child.pid, "signalled", signal=int(sig))


def _note_unreaped() -> None:
    """A parent that is a rank itself may fail of its child's death before it has reaped it."""
    for pid in registry.registered_pids().keys() - {0, os.getpid()}:
        _note_exit(pid, registry.peek_returncode(pid))

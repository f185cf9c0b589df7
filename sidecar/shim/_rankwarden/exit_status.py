"""A rank's own account of how it ends, for when nobody reads its output or its exit code."""

from __future__ import annotations

import os
import sys

from . import ending, monitor
from .ending import describe, uncaught_exception
from .hooks import before, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .registry import Registration

# The process that is followed. A forked child is not.
_pid = 0


def follow(registration: Registration | None) -> None:
    """Without a `registration` of its own, the rank's launcher records the exit code."""
    import atexit

    global _pid
    _pid = os.getpid()
    rank = monitor.current()
    # The code of the latest call of sys.exit, which the program may yet catch.
    requested: int | None = None

    def record(code: int | None) -> None:
        if registration and code is not None and os.getpid() == _pid:
            registration.note("exited", exit={"code": code})

    def note_request(status: object = None, /) -> None:
        nonlocal requested
        if os.getpid() == _pid and ending.is_main_thread():
            requested = 0 if status is None else status & 255 if isinstance(status, int) else 1
            error = sys.exc_info()[1]
            if not requested:
                rank.last_error = None
            elif isinstance(error, Exception):
                rank.last_error = describe(error)

    def record_end() -> None:
        record(1 if uncaught_exception() is not None else 0 if rank.has_ended_well else requested)

    before(sys, "exit", note_request)
    if registration:
        # A process that multiprocessing has forked ends this way.
        before(os, "_exit", lambda status: record(status & 255))
        atexit.register(quietly, record_end)


def watch_multiprocessing(processes: Any) -> None:
    """multiprocessing catches the exception that ends a child, so it never counts as uncaught."""
    run = processes.BaseProcess.run

    def note(error: Any) -> None:
        if os.getpid() == _pid:
            monitor.current().last_error = describe(error)

    def run_and_note(process: Any) -> Any:
        try:
            return run(process)
        except Exception:
            quietly(lambda: note(sys.exc_info()[1]))
            raise

    processes.BaseProcess.run = run_and_note

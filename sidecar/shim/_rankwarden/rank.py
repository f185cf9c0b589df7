"""Installs the hooks of a process that belongs to a rank."""

from __future__ import annotations

import os

from . import ending, markers, monitor
from .hooks import after_import, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SERVERS = ("vllm", "sglang", "tensorrt_llm")
PR_SET_PTRACER = 0x59616D61

_is_watched = False


def watch_process() -> None:
    import atexit

    global _is_watched
    if _is_watched:
        return
    _is_watched = True
    ending.install()
    after_import("pdb", markers.watch_pdb)
    for debugger in markers.DEBUGGERS:
        after_import(debugger, lambda _: markers.note_debugger(True))
    # Kernel events add a host callback to each NCCL launch in a CUDA graph, which servers rely on.
    for server in SERVERS:
        after_import(server, _prefer_light_level)
    # Exit handlers run last to first.
    atexit.register(quietly, lambda: monitor.existing().note_handlers_done())
    atexit.register(quietly, markers.note_writes)


def _prefer_light_level(_: Any) -> None:
    os.environ.setdefault("RANKWARDEN_WATCH_LEVEL", "light")


def allow_reading_by(inspector: int) -> None:
    """Under Yama, only a process's ancestors may read its stack, unless it names another."""
    if inspector and os.path.exists("/proc/sys/kernel/yama"):
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(inspector), 0, 0, 0)

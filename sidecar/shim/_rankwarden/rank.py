"""Installs the hooks of a process that belongs to a rank."""

from __future__ import annotations

import os

from . import ending, markers, monitor
from .files import RANK_DIR
from .groups import watch_groups
from .hooks import C10D, after_import, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SERVERS = ("vllm", "sglang", "tensorrt_llm")


def install() -> None:
    if os.environ.get(RANK_DIR):
        after_import(C10D, watch_groups)
        watch_process()


def watch_process() -> None:
    import atexit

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

"""Lists the variables of the script that has called `protect`."""

from __future__ import annotations

import sys
from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any, Iterator


def variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    """Those of the frame, its file and its callers in that file, with the attributes of `self`."""
    scopes = [frame.f_globals] if frame else []
    while frame and frame.f_globals is scopes[0]:
        scopes.append(_locals(frame))
        frame = frame.f_back
    for scope in scopes:
        yield from list(scope.items())
        for name, value in getattr(scope.get("self"), "__dict__", {}).items():
            yield f"self.{name}", value


def running_in(scope: dict[str, Any] | None) -> FrameType | None:
    """This thread's innermost frame in the file that has these globals."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals is not scope:
        frame = frame.f_back
    return frame


def _locals(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 the frame keeps a copy, in which a deleted checkpoint would live on."""
    kept = frame.f_locals
    found = dict(kept)
    # Any further reference is the script's own, from `locals()`.
    is_private = sys.version_info < (3, 13) and sys.getrefcount(kept) == 3
    if is_private and frame.f_code.co_flags & CO_OPTIMIZED:
        kept.clear()
    return found

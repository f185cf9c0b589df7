"""Finds the thread that trains, where a framework such as Ray keeps the main thread for itself."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

STANDARD_LIBRARY = os.path.dirname(os.__file__)


def find() -> int | None:
    """Its native id. None if the main thread may be it, or if no other stands out."""
    import threading

    frames = sys._current_frames()
    if _may_train(frames.get(threading.main_thread().ident or 0)):
        return None
    found = [it for it in threading.enumerate() if _may_train(frames.get(it.ident or 0))]
    found = [it for it in found if it is not threading.current_thread()]
    return found[0].native_id if len(found) == 1 else None


def _may_train(frame: FrameType | None) -> bool:
    """Whether the stack has the user's own code, or PyTorch's apart from its data loader."""
    while frame is not None:
        file = frame.f_code.co_filename
        is_library = "-packages/" in file or file.startswith(("<", STANDARD_LIBRARY))
        if not is_library or ("/torch/" in file and "/torch/utils/data/" not in file):
            return True
        frame = frame.f_back
    return False

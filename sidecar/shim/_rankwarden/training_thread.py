"""Finds the thread that trains, where a framework such as Ray keeps the main thread for itself."""

from __future__ import annotations

import os

from . import stacks

STANDARD_LIBRARY = os.path.dirname(os.__file__)
# It has a thread of its own, and its hooks also run in a thread that only loads data.
RESCUE = os.path.join(os.path.dirname(__file__), "rescue")


def find() -> int | None:
    """Its native id. None if the main thread may be it, or if no other stands out."""
    import threading

    threads = {
        thread
        for thread, stack in stacks.of_other_threads().items()
        if any(_may_train(file) for file, _ in stack)
    }
    if threading.main_thread().ident in threads:
        return None
    found = [it for it in threading.enumerate() if it.ident in threads]
    return found[0].native_id if len(found) == 1 else None


def _may_train(file: str) -> bool:
    """Whether it is the user's own code, or PyTorch's apart from its data loader."""
    is_library = "-packages/" in file or file.startswith(("<", STANDARD_LIBRARY, RESCUE))
    return not is_library or ("/torch/" in file and "/torch/utils/data/" not in file)

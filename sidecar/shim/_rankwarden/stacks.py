"""Reads the stacks of the job's threads without holding on to them.

A frame keeps its variables alive, also after its function has returned. They may be tensors that
fill the GPU, so no frame leaves this module.
"""

from __future__ import annotations

import _thread
import sys


def of_other_threads() -> dict[int, list[tuple[str, int]]]:
    """By thread identifier: each call's file and line, innermost first."""
    from traceback import walk_stack

    frames = sys._current_frames()
    # This call's own frame would close a cycle, which only the garbage collector frees.
    del frames[_thread.get_ident()]
    return {
        thread: [(frame.f_code.co_filename, line or 0) for frame, line in walk_stack(innermost)]
        for thread, innermost in frames.items()
    }

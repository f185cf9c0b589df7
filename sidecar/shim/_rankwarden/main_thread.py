"""Tells a main thread that is stuck in one native call from one that keeps returning to Python.

Both can show the same stack and the same CPU load, as a rank does that waits for a stuck GPU in
`loss.item()` and one that evaluates a model. Python runs a pending call in the main thread, before
its next instruction. The call here only posts a semaphore, so no code of ours runs in that thread.
"""

from __future__ import annotations

# More than a sem_t takes on any Linux.
SEMAPHORE_BYTES = 64


class MainThreadProbe:
    def __init__(self) -> None:
        import ctypes

        # These calls keep the GIL.
        self._c = ctypes.PyDLL(None)
        self._c.calloc.restype = ctypes.c_void_p
        # Never freed, as a call may still be pending when the interpreter ends.
        self._semaphore = ctypes.c_void_p(self._c.calloc(1, SEMAPHORE_BYTES))
        self._c.sem_init(self._semaphore, 0, 0)
        self._is_pending = False

    def has_run(self) -> bool:
        """Whether the main thread has run any Python since the last call that returned true."""
        if self._is_pending and self._c.sem_trywait(self._semaphore) != 0:
            return False
        self._is_pending = self._c.Py_AddPendingCall(self._c.sem_post, self._semaphore) == 0
        return True

"""Tells a GPU that does not get through its work from one that does.

While the main thread stays in one native call, this puts a CUDA event at the end of the default
stream and sees whether the GPU reaches it. At other times it makes no CUDA call. It only uses
contexts that the program has made.

A CUDA call can block for as long as the GPU is stuck, but also behind another thread's work on the
host, such as loading a module. So one thread passes events, and another sees whether the stream is
ever empty. That query blocks only behind a launch that waits for room in the stream.
"""

from __future__ import annotations

import os
from time import monotonic, sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

POLL_SECONDS = 0.25
BLOCKED_AFTER_SECONDS = 1.5

# From cuda.h.
SUCCESS, NOT_READY = 0, 600
LEGACY_STREAM = 1
CAPTURE_MODE_RELAXED = 2
EVENT_DISABLE_TIMING = 2


def driver() -> Any:
    """Raises OSError unless the program has loaded it. Its calls release the GIL."""
    import ctypes

    return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)


def relax_capture_mode() -> None:
    """Without this, a query from the calling thread would break another thread's graph capture."""
    from ctypes import byref, c_int

    driver().cuThreadExchangeStreamCaptureMode(byref(c_int(CAPTURE_MODE_RELAXED)))


class GpuProbe:
    """Lasts for one native call of the main thread, until `stop`."""

    def __init__(self, name_thread: Callable[[], None]) -> None:
        self._cuda = driver()
        self._name_thread = name_thread
        self._is_stopped = False
        # By device, since when its stream has held work that is not known to move.
        self._busy_since: dict[int, float] = {}
        self._moving: set[int] = set()
        self._with_events: set[int] = set()
        self._start(self._find_devices)

    def state(self) -> str | None:
        now, busy_since = monotonic(), dict(self._busy_since)
        if any(now - since >= BLOCKED_AFTER_SECONDS for since in busy_since.values()):
            return "blocked"
        return "free" if self._moving and self._moving >= busy_since.keys() else None

    def stop(self) -> None:
        self._is_stopped = True

    def _start(self, work: Callable[..., None], *arguments: Any) -> None:
        import threading

        def run() -> None:
            try:
                self._name_thread()
                relax_capture_mode()
                work(*arguments)
            except Exception:
                self._give_up()

        threading.Thread(target=run, name="rankwarden", daemon=True).start()

    def _give_up(self) -> None:
        """Leaves the GPU's state unknown."""
        self._is_stopped = True
        self._busy_since.clear()
        self._moving.clear()

    def _find_devices(self) -> None:
        from ctypes import byref, c_int, c_uint

        count, is_active = c_int(), c_int()
        _check(self._cuda.cuDeviceGetCount(byref(count)))
        for device in range(count.value):
            self._cuda.cuDevicePrimaryCtxGetState(device, byref(c_uint()), byref(is_active))
            if is_active.value:
                self._start(self._repeat, self._query_stream, device)

    def _repeat(self, step: Callable[[int], None], device: int) -> None:
        from ctypes import byref, c_void_p

        cuda, context = self._cuda, c_void_p()
        _check(cuda.cuDevicePrimaryCtxRetain(byref(context), device))
        try:
            _check(cuda.cuCtxSetCurrent(context))
            while not self._is_stopped:
                step(device)
                sleep(POLL_SECONDS)
        finally:
            cuda.cuDevicePrimaryCtxRelease_v2(device)

    def _default_stream(self) -> Any:
        """Raises while a stream that synchronises with it is captured: a use would break that."""
        from ctypes import byref, c_int, c_void_p

        stream = c_void_p(LEGACY_STREAM)
        _check(self._cuda.cuStreamIsCapturing(stream, byref(c_int())))
        return stream

    def _query_stream(self, device: int) -> None:
        stream = self._default_stream()
        self._busy_since.setdefault(device, monotonic())
        if _is_done(self._cuda.cuStreamQuery(stream)):
            self._note_progress(device)
        elif device not in self._with_events:
            self._with_events.add(device)
            self._start(self._repeat, self._pass_event, device)

    def _pass_event(self, device: int) -> None:
        from ctypes import byref, c_void_p

        cuda, event = self._cuda, c_void_p()
        _check(cuda.cuEventCreate(byref(event), EVENT_DISABLE_TIMING))
        try:
            # The main thread may have gone on while that call was blocked.
            if self._is_stopped:
                return
            _check(cuda.cuEventRecord(event, self._default_stream()))
            while not self._is_stopped and not _is_done(cuda.cuEventQuery(event)):
                sleep(POLL_SECONDS)
            self._note_progress(device)
        finally:
            cuda.cuEventDestroy_v2(event)

    def _note_progress(self, device: int) -> None:
        self._busy_since.pop(device, None)
        if not self._is_stopped:
            self._moving.add(device)


def _check(result: int) -> None:
    if result != SUCCESS:
        raise OSError(f"CUDA error {result}")


def _is_done(result: int) -> bool:
    if result != NOT_READY:
        _check(result)
    return result == SUCCESS

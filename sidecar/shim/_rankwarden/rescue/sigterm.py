"""Delays the default action of SIGTERM, which torchrun or `mp.spawn` sends to surviving ranks.

A Python handler would not run while the main thread waits in a collective, and libraries would take
it for the script's own. faulthandler's is native and unseen, and a script's handler replaces it.
"""

from __future__ import annotations

import faulthandler
import os
import select
import signal


def has_script_handler() -> bool:
    return signal.getsignal(signal.SIGTERM) != signal.SIG_DFL


class Sigterm:
    def __init__(self) -> None:
        self._read, self._write = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._poll = select.poll()
        self._poll.register(self._read, select.POLLIN)
        # A native handler, or another user of faulthandler, is left alone too.
        self._is_held = not has_script_handler() and not _is_caught()
        if self._is_held:
            faulthandler.register(signal.SIGTERM, self._write, all_threads=False)

    def wait(self, seconds: float) -> bool:
        """Returns whether the signal has come."""
        return bool(self._poll.poll(1000 * seconds))

    def let_go(self) -> None:
        """Unregistering restores the default action, so it must not undo a script's handler."""
        if self._is_held and not has_script_handler():
            faulthandler.unregister(signal.SIGTERM)
        self._is_held = False

    def release(self) -> None:
        """Ends the process if the signal has come."""
        self.let_go()
        if self.wait(0):
            os.read(self._read, 1 << 16)
            os.kill(os.getpid(), signal.SIGTERM)


def _is_caught() -> bool:
    with open("/proc/self/status") as status:
        mask = next((line.split()[1] for line in status if line.startswith("SigCgt:")), "0")
    return bool(int(mask, 16) >> (signal.SIGTERM - 1) & 1)

"""Python runs this at start-up, because the launcher or `preload` puts it on PYTHONPATH.

It installs the shim, takes its folder off the path, and runs the sitecustomize that it hid. A
standby then waits here.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    role = os.environ.pop("RANKWARDEN_STANDBY_ROLE", "")
    # The launcher's own process leads a session. Any other Python is a wrapper's helper.
    role = role if role and os.getsid(0) == os.getpid() else ""
    # For when the program is about to begin, which for a standby is at its release.
    at_start = []
    try:
        from _rankwarden import hooks, markers, startup, store

        startup.install(here)
        at_start = [store.install, markers.count_writes_from_now]
    except Exception:  # the job goes on unwatched
        pass
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        if role:
            _take_part_in_standby(role)
        for action in at_start:
            hooks.quietly(action)


def _take_part_in_standby(role: str) -> None:
    try:
        from _rankwarden import hooks, standby, store

        standby.take_part(role, lambda: hooks.quietly(store.prepare))
    except BaseException:
        # Python would go on to the program, which a standby must not run before its release.
        if not role.startswith(":"):
            os._exit(1)


_start()

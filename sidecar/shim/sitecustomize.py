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
        from _rankwarden import hooks, markers

        if os.environ.get("RANKWARDEN_SHIM") == here:
            from _rankwarden import registration

            registration.install(here)
        else:
            from _rankwarden import launcher_guard, rank, store

            rank.install()
            launcher_guard.install()
            at_start.append(store.install)
        at_start.append(markers.count_writes_from_now)
        if os.environ.get("RANKWARDEN_INNER_DIR"):
            from _rankwarden import children

            children.follow_plan(os.environ["RANKWARDEN_INNER_DIR"])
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

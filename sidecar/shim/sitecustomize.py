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
        if role:
            __import__("_rankwarden_standby")
        import _rankwarden_marks
        import _rankwarden_shim

        if os.environ.get("RANKWARDEN_SHIM") == here:
            import _rankwarden_attach

            _rankwarden_attach.install(here)
        else:
            import _rankwarden_guard
            import _rankwarden_store

            _rankwarden_shim.install()
            _rankwarden_guard.install()
            at_start.append(_rankwarden_store.install)
        at_start.append(_rankwarden_marks.count_writes_from_now)
        if os.environ.get("RANKWARDEN_INNER_DIR"):
            import _rankwarden_inner

            _rankwarden_inner.follow_plan(os.environ["RANKWARDEN_INNER_DIR"])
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
            _rankwarden_shim.quietly(action)


def _take_part_in_standby(role: str) -> None:
    def prepare_store() -> None:
        sys.modules["_rankwarden_shim"].quietly(lambda: sys.modules["_rankwarden_store"].prepare())

    try:
        sys.modules["_rankwarden_standby"].take_part(role, prepare_store)
    except BaseException:
        # Python would go on to the program, which a standby must not run before its release.
        if not role.startswith(":"):
            os._exit(1)


_start()

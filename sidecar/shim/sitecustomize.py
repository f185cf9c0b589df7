"""Python runs this at start-up, because the launcher or `preload` puts it on PYTHONPATH.

It installs the shim, takes its folder off the path, and runs the sitecustomize that it hid.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        import _rankwarden_shim

        if os.environ.get("RANKWARDEN_SHIM") == here:
            import _rankwarden_attach

            _rankwarden_attach.install(here)
        else:
            _rankwarden_shim.install()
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


_start()

"""Imports `heavy`, and writes down how it is being run.

In each attempt it then waits for the file `end-ATTEMPT`, and does what that says.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from pathlib import Path

before = {"variables": dict(os.environ), "path": sys.path[:]}
os.environ["SET_BY_SCRIPT"] = "rank " + os.environ["RANK"]
sys.path.append(os.environ["LIBRARY"])

import heavy  # noqa: E402


def name_of_main():
    return __name__


if __name__ == "__main__":
    import heavy.late

    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        worker = pool.apply(name_of_main)
    same = {
        "argv": sys.argv,
        "file": __file__,
        "spec": __spec__ and __spec__.name,
        "globals": sorted(globals()),
        "flags": [str(sys.flags), sys.warnoptions],
        "path": [before["path"], sys.path],
        "stack": [frame.name for frame in traceback.extract_stack()],
        "worker": worker,
        "signal": str(signal.getsignal(signal.SIGUSR1)),
        "files": len(os.listdir("/proc/self/fd")),
        "seen by heavy": heavy.SEEN,
        "set by heavy": os.environ["SET_BY_HEAVY"],
    }
    told = {"same": same, "variables": before["variables"], "was ahead": heavy.WAS_AHEAD}
    Path(f"new-{rank}").write_text(json.dumps(told))
    os.replace(f"new-{rank}", f"told-{attempt}-{rank}")
    while not (end := Path(f"end-{attempt}")).exists():
        time.sleep(0.02)
    if (end.read_text(), rank) == ("exit", "1"):
        sys.exit(3)
    if (end.read_text(), rank) == ("raise", "1"):
        raise ValueError("a bad batch")  # marks: raises

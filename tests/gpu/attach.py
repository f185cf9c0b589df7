#!/usr/bin/env python3
"""Ranks on real NCCL that no launcher of ours has started: they must load the plugin, and show
which of them is late.

    tests/gpu/attach.py BINARY
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from runner import run_cases, versions

from support.attached_pod import Pod
from support.paths import JOBS
from support.training import place_of
from support.waiting import wait_for


def sees_who_is_late(start_ranks, ranks, job, _):
    with tempfile.TemporaryDirectory() as folder:
        pod = Pod(Path(folder, "pod"))
        os.chdir(folder)
        try:
            start_ranks(pod)
            pod.until_training(ranks)
            late = 1 if job == "obeys.py" else 2
            pod.order(late, "sleep")
            pod.wanted = [late]
            asleep = pod.until(late, lambda it: it.get("stack") and it["quiet"] > 3000, "its stack")
            frame, mark = asleep["stack"][0], "sleep" if job == "obeys.py" else "sleeps"
            assert f"{Path(frame['file']).name}:{frame['line']} " == place_of(mark, job), frame
            waiter = wait_for(lambda: pod.rank(0))
            (ours,), (theirs,) = (
                [it["position"] for it in rank["comms"]] for rank in (asleep, waiter)
            )
            states = [it["unfinished"]["state"] for it in (ours, theirs)]
            # An attached pod gets level `light` from NCCL 2.31 on.
            sees_ends = tuple(map(int, versions()[1].split("."))) < (2, 31)
            assert states == (["nothing", "oldest"] if sees_ends else ["unseen"] * 2), states
            assert waiter["operations"] - asleep["operations"] == 1
            assert len(list(pod.folder.glob("shared/ranks/*/*.page"))) == ranks
        finally:
            pod.close()


def torchrun(pod):
    flags = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    pod.start(sys.executable, *flags, JOBS / "obeys.py", "nccl", pod.folder / "orders")


def spawn(pod):
    pod.start(sys.executable, JOBS / "obeys.py", "nccl", pod.folder / "orders", 2, "spawn")


def jax(pod):
    for rank in "012":
        env = {"RANK": rank, "WORLD_SIZE": "3", "TORCHELASTIC_RESTART_COUNT": "0"}
        pod.start(sys.executable, JOBS / "frameworks.py", "jax", **env)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    os.environ["RANKWARDEN_BINARY"] = str(Path(sys.argv[1]).resolve())
    cases = [(torchrun, 2, "obeys.py"), (spawn, 2, "obeys.py"), (jax, 3, "frameworks.py")]
    sys.exit(not run_cases([(it[0].__name__, partial(sees_who_is_late, *it)) for it in cases]))

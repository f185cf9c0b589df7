#!/usr/bin/env python3
"""comm-lib on real NCCL, four ranks on one GPU.

    tests/gpu/comm.py FOLDER [WORD...]

FOLDER holds `rankwarden`, comm-lib's test binary as `comm` and its example `train`; `build.sh`
makes it. With WORDs, only the cases whose names hold one are run. NCCL is PyTorch's own.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from runner import run_cases

from support.libraries import use_pytorchs_nccl
from support.paths import JOBS
from support.training import INJECTED, run_ranks, train_with

SHARE = JOBS / "share_gpu.sh"
last_lines = set()


def scenario(name, _start):
    """Without a launcher, which would act on the faults that scenarios plant."""
    run_ranks(4, [SHARE, built / "comm", name, "--exact", "--ignored", "--nocapture"], 90)


def conforms(level, start):
    """With the plugin, whose page must agree on all ranks or the run fails as a mismatch."""
    test = [SHARE, built / "comm", "on_gpu::every_collective", "--ignored", "--test-threads=1"]
    run = start("run", "--nproc-per-node", 4, "--", *test, env={"RANKWARDEN_WATCH_LEVEL": level})
    assert run.finish().incidents == [] and run.out.count("2 passed") == 4


def survives(fault, incidents, start, **env):
    run, last_line = train_with(start, [SHARE, built / "train", "nccl"], fault, **env)
    last_lines.add(last_line)
    assert run.incidents == incidents and len(last_lines) == 1, (run.incidents, last_lines)
    if not incidents:
        return last_line
    # With the plugin in the same process, one of the two records the communicator.
    (trace,) = run.traces(1)
    assert trace["name"] == "world" and bool(trace["peers"]) == (env == {}), trace
    if "step=" in fault:
        held = [t for t in trace["transfers"] if t["sending"] and t["waits_for"] == "peer"]
        assert {(t["operation"], t["peer"], t["step"]) for t in held} == {(50, 2, 0)}, trace
    return run.report["incidents"][0]["summary"]


def cases():
    listed = subprocess.check_output([built / "comm", "--list", "--ignored"], text=True)
    names = [line.removesuffix(": test") for line in listed.splitlines() if line.endswith(": test")]
    light = {"RANKWARDEN_WATCH_LEVEL": "light"}
    # A stall of the whole call comes before NCCL sees it.
    faults = {"": [], **INJECTED, "stall:rank=2,op=50": [("absent", [2], "restart")]}
    skip = "skip:rank=2,op=90"
    return {
        **{name: partial(scenario, name) for name in names},
        **{f"run-conforms-{level}": partial(conforms, level) for level in ("full", "light")},
        **{f"run-{fault or 'none'}": partial(survives, fault, faults[fault]) for fault in faults},
        "run-skip-light": partial(survives, skip, faults[skip], **light),
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    built, words = Path(sys.argv[1]).resolve(), sys.argv[2:] or [""]
    os.environ["RANKWARDEN_BINARY"] = str(built / "rankwarden")
    use_pytorchs_nccl()
    chosen = {name: case for name, case in cases().items() if any(w in name for w in words)}
    sys.exit(not run_cases(chosen.items()))

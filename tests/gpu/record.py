#!/usr/bin/env python3
"""Records the callbacks of the NCCL that PyTorch loads, as tests/data/recordings holds them.

    tests/gpu/record.py FOLDER [CASE...]

Writes FOLDER/CASE-VERSION for each case, by default all. It needs NCCL 2.28 or later.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from runner import preloading, ras_port, run_cases, versions

from support.libraries import compile_library
from support.paths import JOBS
from support.system import free_port
from support.waiting import wait_for

RANKS, SECONDS_IN_THE_FAULT = 3, 4
# Each has its cause, its culprits, its action and what happens.
CASES = {
    "healthy": ("none", [], "none", "Nothing is planted."),
    "absent": ("absent", [1], "restart", "Rank 1 sleeps before an all-reduce."),
    "gpu-stuck": ("gpu-stuck", [1], "restart", "Rank 1 enqueues behind an endless kernel."),
    "link-stall": ("link", [1, 2], "restart", "Rank 1's sends to rank 2 never leave."),
    "size-mismatch": ("mismatch", [1], "fail", "Rank 1 reduces a quarter as many elements."),
}


def run_job(name, folder):
    plugin = compile_library(folder / "plugin.so", "recording_plugin.c", "-Wl,-z,nodelete")
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(RANKS)}
    env |= {"NCCL_PROFILER_PLUGIN": plugin, "RAS_PORT": str(ras_port(list(CASES).index(name)))}
    # As rankwarden sets them.
    env |= {"NCCL_ALLGATHERV_ENABLE": "0", "NCCL_SET_THREAD_NAME": "1"}
    if name == "link-stall":
        env["LD_PRELOAD"] = preloading(compile_library(folder / "stall.so", "stall_link.c"))
        env["RECORD_STEPS"] = "1"
    command = [sys.executable, JOBS / "recorded.py", name]
    ranks = [
        subprocess.Popen(command, cwd=folder, env=os.environ | env | {"RANK": str(rank)})
        for rank in range(RANKS)
    ]
    codes = lambda: [rank.poll() for rank in ranks]
    try:
        wait_for(lambda: any(codes()) or len(list(folder.glob("ready-*"))) == RANKS, "the ranks")
        if name == "healthy":
            wait_for(lambda: any(codes()) or None not in codes(), "the job's end")
        else:
            time.sleep(SECONDS_IN_THE_FAULT)
        assert codes() == [0 if name == "healthy" else None] * RANKS, codes()
        # Read before the kill, to which the other ranks would react.
        return [(folder / f"rank{rank}.events").read_text() for rank in range(RANKS)]
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.wait()


def record(name, _start):
    with tempfile.TemporaryDirectory() as scratch:
        recordings = run_job(name, Path(scratch))
    (interface,) = set(re.findall(r" interface=(\d+)", "".join(recordings)))
    truth = dict(zip(["cause", "culprit_ranks", "action", "why"], CASES[name], strict=True))
    truth |= {"labels": "planted fault", "pytorch": pytorch, "nccl": nccl}
    truth["interface"] = int(interface)
    if name == "gpu-stuck":
        # A replay has no GPU to ask, so only kernel events can show this.
        truth["level"] = "full"
    folder = output / f"{name}-{nccl}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")
    for rank, events in enumerate(recordings):
        (folder / f"rank{rank}.events").write_text(events)
    for events in recordings:
        assert " kernel- " in events, "NCCL has reported no kernel"
        assert " finalize " in events or name != "healthy", "the replay would hang"
    return f"{''.join(recordings).count(chr(10))} events through interface {interface}"


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= CASES.keys():
        sys.exit(f"{__doc__}\nThe cases are {', '.join(CASES)}.")
    output, (pytorch, nccl) = Path(sys.argv[1]), versions()
    print(f"PyTorch {pytorch}, NCCL {nccl}", flush=True)
    chosen = [(name, partial(record, name)) for name in sys.argv[2:] or CASES]
    sys.exit(not run_cases(chosen, side_by_side=len(chosen)))

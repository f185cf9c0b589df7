"""A driver that runs trials of two forked ranks each, and goes on after a trial that fails.

    trials.py [--strict] TRIAL...

A trial is `ok`, `raises`, `killed`, `pauses` or `sleeps`, which is what its rank 1 does.
Trials that are joined by `+` run at the same time.
With --strict, a failed trial fails the driver.
"""

import os
import signal
import sys
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank, trial, store):
    timeout = timedelta(seconds=9 if trial == "sleeps" else 600)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    for step in range(70 if "+" in sys.argv[-1] and trial == "ok" else 10):
        if (rank, step) == (1, 5):
            if trial == "raises":
                raise ValueError("a bad batch")  # marks: raises
            if trial == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if trial == "pauses":
                time.sleep(6)
            if trial == "sleeps":
                time.sleep(999)  # marks: sleeps
        dist.all_reduce(torch.ones(1))
        time.sleep(0.1)
    dist.destroy_process_group()


def start(trial):
    store = os.path.join(tempfile.mkdtemp(dir="."), "store")
    arguments = (trial, os.path.abspath(store))
    return mp.start_processes(train, arguments, nprocs=2, join=False, start_method="fork")


for trials in (word for word in sys.argv[1:] if word != "--strict"):
    for trial, ranks in [(trial, start(trial)) for trial in trials.split("+")]:
        try:
            while not ranks.join():
                pass
            print(trial, "finished")
        except (mp.ProcessRaisedException, mp.ProcessExitedException):
            if "--strict" in sys.argv:
                raise
            print(trial, "failed")
            # Longer than a death takes to be acted on.
            time.sleep(1.5)

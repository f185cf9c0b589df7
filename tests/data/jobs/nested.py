"""Three Gloo ranks under a launcher, with the next of the given faults in each attempt.

nested.py FAULT:RANK...
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def interrupted(*_):
    raise RuntimeError("told to end")


faults = [word for word in sys.argv[1:] if not word.startswith("--local")]
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo")
rank = dist.get_rank()
fault, _, culprit = (faults[attempt:] or [""])[0].partition(":")
if rank == 0:
    signal.signal(signal.SIGTERM, interrupted)
dist.all_reduce(torch.ones(1))

if culprit != str(rank):
    # These two are ended by their launcher, and not by a lost connection.
    if fault in ("killed", "exits"):
        time.sleep(999)
elif fault == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
elif fault == "exits":
    sys.exit(f"KeyError: 'of rank {rank}'")
elif fault == "raises":
    raise ValueError("a bad batch")  # marks: raises
elif fault == "sleeps":
    time.sleep(999)  # marks: sleeps
elif fault == "stopped":
    os.kill(os.getpid(), signal.SIGSTOP)
elif fault == "quits":
    sys.exit(0)
elif fault == "mismatch":
    dist.broadcast(torch.ones(1), rank)
dist.all_reduce(torch.ones(1))
os.write(1, f"rank {rank} of {dist.get_world_size()} finished\n".encode())
dist.destroy_process_group()

"""A collective of a side group times out, and the script goes on."""

import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from common import RANK, say

dist.init_process_group("gloo")
side = dist.new_group(timeout=timedelta(seconds=4))
if RANK == 0:
    try:
        dist.barrier(side)
    except RuntimeError:
        say("nobody came")
    Path("gave-up").touch()
while not Path("gave-up").exists():
    time.sleep(0.1)
dist.barrier()
if RANK == 0:
    time.sleep(7)  # The other rank leaves, and has never joined the side group's barrier.
dist.destroy_process_group()

"""Rank 0 is gone before the others build a group."""

# flags: --nproc-per-node 3

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK, say

dist.init_process_group("gloo")
pid = torch.tensor(os.getpid())
dist.broadcast(pid, 0)
dist.barrier()
if RANK == 0:
    raise SystemExit(0)
stat = Path(f"/proc/{int(pid)}/stat")
while os.path.exists(stat):
    time.sleep(0.1)
group = dist.new_group([1, 2], use_local_synchronization=True)
total = torch.ones(1)
dist.all_reduce(total, group=group)
say(total.item())
dist.destroy_process_group()

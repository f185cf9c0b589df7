"""A rank raises once, and its clean-up calls a barrier while its peer is elsewhere."""

# flags: --max-restarts 1

import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from common import ATTEMPT, RANK, say

store = f"file://{tempfile.gettempdir()}/store-{ATTEMPT}"
dist.init_process_group("gloo", store, timedelta(seconds=8), 2, RANK)
try:
    for step in range(20):
        if (step, RANK, ATTEMPT) == (10, 1, 0):
            raise OSError(5, "Input/output error")
        dist.all_reduce(torch.ones(100))
finally:
    dist.barrier()
say("finished in attempt", ATTEMPT)
dist.destroy_process_group()

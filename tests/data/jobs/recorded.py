"""A few calls of each kind on ranks that share one GPU, and then a fault in rank 1.

    recorded.py (healthy | absent | gpu-stuck | link-stall | size-mismatch)

Each rank makes the file `ready-RANK` just before the collective that the fault is in.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import one_gpu

one_gpu.share()
dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
rank, ranks = dist.get_rank(), dist.get_world_size()
fault = sys.argv[1] if rank == 1 else None
small, other = torch.ones(1024, device="cuda"), torch.ones(1024, device="cuda")
large = torch.ones(1 << (22 if sys.argv[1] == "size-mismatch" else 18), device="cuda")
send = dist.P2POp(dist.isend, small, (rank + 1) % ranks)
receive = dist.P2POp(dist.irecv, other, (rank - 1) % ranks)


def exchange():
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


for call in [
    lambda: dist.all_reduce(small),
    lambda: dist.broadcast(small, src=0),
    lambda: dist.all_gather_into_tensor(large[: 1024 * ranks], small),
    exchange,
    lambda: dist.all_reduce(large),
    lambda: dist.all_reduce(small),
]:
    call()
    torch.cuda.synchronize()
# The last sends leave before a link is stalled.
time.sleep(0.5)
Path(f"ready-{rank}").touch()
if fault == "absent":
    time.sleep(999)
if fault == "gpu-stuck":
    torch.cuda._sleep(1 << 42)
if fault == "link-stall":
    os.environ["STALL_SENDS"] = "1"
dist.all_reduce(large[: 1 << 20] if fault == "size-mismatch" else large)
torch.cuda.synchronize()
if sys.argv[1] != "healthy":
    time.sleep(999)
dist.destroy_process_group()

"""Sends and receives, and no destroy_process_group."""

import torch
import torch.distributed as dist
from common import RANK, say

dist.init_process_group("gloo")
value = torch.zeros(1)
for _ in range(20):
    for sender in (0, 1):
        dist.send(value + 1, 1 - RANK) if RANK == sender else dist.recv(value, sender)
say(value.item())
dist.barrier()

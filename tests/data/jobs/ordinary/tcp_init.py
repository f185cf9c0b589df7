"""The group is built from a URL, and objects are gathered."""

import os

import torch.distributed as dist
from common import RANK, say

url = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
dist.init_process_group("gloo", url, rank=RANK, world_size=2)
gathered = [None, None]
dist.all_gather_object(gathered, "x" * (1 + 50 * RANK))
say([len(text) for text in gathered])
dist.destroy_process_group()

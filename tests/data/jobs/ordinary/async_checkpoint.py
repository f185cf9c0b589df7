"""A distributed checkpoint is saved in the background, and loaded again."""

import shutil

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import RANK, say

dist.init_process_group("gloo")
state = {"weights": torch.arange(8.0)}
dcp.async_save(state, checkpoint_id="checkpoint").result()
loaded = {"weights": torch.zeros(8)}
dcp.load(loaded, checkpoint_id="checkpoint")
say(loaded["weights"].tolist())
dist.barrier()
if RANK == 0:
    shutil.rmtree("checkpoint")
dist.destroy_process_group()

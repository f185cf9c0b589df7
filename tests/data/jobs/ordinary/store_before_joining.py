"""The ranks agree on a name through the launcher's store, before they join the job."""

import os

import torch.distributed as dist
from common import RANK, say

store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if RANK == 0:
    store.set("experiment", "baseline")
say(store.get("experiment"), isinstance(store, dist.TCPStore))
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()

"""The script opens a store of its own on the master port, and one on another port."""

import os

import torch.distributed as dist
from common import RANK, say

dist.init_process_group("gloo")
host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
shared = dist.TCPStore(host, port, is_master=RANK == 0, multi_tenant=True)
if RANK == 0:
    own = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    own.set("greeting", "hello")
    shared.set("port", str(own.port))
say(dist.TCPStore(host, int(shared.get("port"))).get("greeting"))
dist.barrier()
dist.destroy_process_group()

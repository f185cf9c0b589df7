"""Does its work, and then rank 0 hangs: in a `thread` of its own, or in its `teardown`."""

import sys
import threading

import torch.distributed as dist


def hang(*_):
    threading.Event().wait()


dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0 and sys.argv[1] == "thread":
    threading.Thread(target=hang, name="uploader").start()
elif dist.get_rank() == 0:
    dist.distributed_c10d._update_default_pg = hang
dist.destroy_process_group()

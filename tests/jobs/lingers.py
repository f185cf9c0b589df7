"""Does its work, and then rank 0 waits for a thread that never ends."""

import threading

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    threading.Thread(target=threading.Event().wait).start()
dist.destroy_process_group()

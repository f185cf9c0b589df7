"""Two ranks hang on their way out, and then the third fails with secrets in its words."""

import os
import threading
import time
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record


def hang():
    Path(f"hangs-{rank}").touch()
    time.sleep(999)


def returns():
    threading.Thread(target=lambda: (threading.main_thread().join(), hang())).start()
    dist.destroy_process_group()


def destroys():
    dist.distributed_c10d._update_default_pg = lambda _: hang()
    dist.destroy_process_group()


@record
def fails():
    while len(list(Path().glob("hangs-*"))) < rank:
        time.sleep(0.05)
    print("logging in with", os.environ["SITE_TOKEN"])
    raise ValueError(f"{os.environ['LICENCE']} is refused by https://me:hunter2@host/")


dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
[returns, destroys, fails][rank]()

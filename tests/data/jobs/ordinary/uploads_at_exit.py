"""A thread and an exit handler work on after the script has ended."""

import atexit
import threading
import time
from pathlib import Path

import torch.distributed as dist
from common import RANK


def upload(name):
    time.sleep(3)
    Path(name).write_text("uploaded")


dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
if RANK == 0:
    threading.Thread(target=upload, args=["model"]).start()
    atexit.register(upload, "metrics")

"""Two ranks on NCCL that pause, hang or leave in the first attempt, as the argument names."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

rank = int(os.environ["RANK"])
ras_port = int(os.environ.get("RAS_PORT", 28028)) + rank
os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_RAS_ADDR=f"localhost:{ras_port}")
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

PAUSE = 20
# CUDA is in use before the store's process is forked.
loss = torch.ones(1, device="cuda")


def train():
    for _ in range(20):
        dist.all_reduce(loss.fill_(1))
        loss.item()


def sleeps():
    if rank == 1:
        time.sleep(PAUSE)


def hangs():
    if rank == 1:
        time.sleep(999)


def evaluates():
    """Nearly all of its time goes by in `item`, as that of a rank with a stuck GPU does."""
    end = time.monotonic() + PAUSE
    while rank == 1 and time.monotonic() < end:
        torch.cuda._sleep(1 << 27)
        loss.item()


def waits_for_a_stuck_gpu():
    if rank == 1:
        torch.cuda._sleep(1 << 42)
        loss.item()


def dies_beside_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: None)
    if rank == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)


def dies_during_a_checkpoint():
    if rank == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    with open("partial", "wb", buffering=0) as file:
        for _ in range(40):
            file.write(torch.ones(1 << 16, device="cuda").cpu().numpy().tobytes())
            time.sleep(0.2)
    os.rename("partial", "result")


def uploads_after_the_end():
    threading.Timer(PAUSE, Path("result").touch).start()
    sys.exit()


def outlives_rank_0():
    if rank == 1:
        time.sleep(8)
        store = dist.distributed_c10d._get_default_store()
        store.set("key", "value")
        Path("result").write_bytes(store.get("key"))
    dist.destroy_process_group()
    sys.exit()


dist.init_process_group("nccl", timeout=timedelta(seconds=int(os.environ["COLLECTIVE_TIMEOUT"])))
train()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    globals()[sys.argv[1]]()
train()
dist.destroy_process_group()

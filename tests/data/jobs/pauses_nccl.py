"""Two ranks on NCCL that pause, hang or leave in the first attempt, as the argument names.

The file `fault` gets the time at which rank 1 began to.
"""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import one_gpu

PAUSE = 15
# Of an H100 at its highest clock. A slower GPU takes longer over a kernel.
CYCLES_A_SECOND = 2 * 10**9
rank = int(os.environ["RANK"])
one_gpu.share()
# CUDA is in use before the store's process is forked.
loss = torch.ones(1, device="cuda")


def train(steps):
    for _ in range(steps):
        dist.all_reduce(loss.fill_(1))
        loss.item()


def sleeps():
    if rank == 1:
        time.sleep(PAUSE)


def hangs():
    if rank == 1:
        time.sleep(999)


def spins():
    while rank == 1:
        pass


def evaluates():
    """Nearly all of its time goes by in `item`, as that of a rank with a stuck GPU does."""
    end = time.monotonic() + PAUSE
    while rank == 1 and time.monotonic() < end:
        torch.cuda._sleep(1 << 27)
        loss.item()


def runs_a_long_kernel():
    if rank == 1:
        torch.cuda._sleep(PAUSE * CYCLES_A_SECOND)
        loss.item()


def captures_graphs():
    """In the default mode, an unsafe CUDA call from any thread spoils a capture."""
    if rank != 1:
        return
    total = torch.zeros(1, device="cuda").add_(1)
    # PyTorch's watchdog is done with the last collective by then, and makes no such call itself.
    time.sleep(1)

    def capture(seconds):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total.add_(1)
            time.sleep(seconds)
            total.add_(2)
        total.zero_()
        graph.replay()
        assert total.item() == 3

    def capture_often():
        end = time.monotonic() + PAUSE / 2
        while time.monotonic() < end:
            capture(0.02)

    # The GPU is probed while the main thread stays in one call. First that is within one capture,
    # and then while many begin and end.
    capture(PAUSE / 2)
    with ThreadPoolExecutor() as pool:
        pool.submit(capture_often).result()
    Path("result").touch()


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
train(20)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if rank == 1:
        Path("fault").write_text(str(time.time()))
    globals()[sys.argv[1]]()
train(2)
dist.destroy_process_group()

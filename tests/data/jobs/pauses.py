"""Rank 1 of two pauses or hangs in its first attempt, in the way that the argument names."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


def train():
    for _ in range(20):
        dist.all_reduce(torch.ones(1))


def log_metrics():
    while True:
        with open(f"metrics-{rank}", "a") as file:
            file.write(json.dumps(list(range(1000))))
        time.sleep(0.5)


def spin():
    """As NVSHMEM's proxy does: in native code, for ever."""
    import ctypes

    lock, libc = ctypes.c_int(), ctypes.CDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    while True:
        libc.pthread_spin_lock(ctypes.byref(lock))


def hangs_beside_background_threads():
    if rank == 1:
        threading.Thread(target=log_metrics, daemon=True).start()
        threading.Thread(target=spin, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: None)
        began = time.monotonic()
    # The threads run through a part of the healthy job.
    while True:
        age = torch.tensor(time.monotonic() - began if rank == 1 else 0.0)
        dist.all_reduce(age)
        if age > 2:
            break
    if rank == 1:
        threading.Event().wait()


def debugs():
    if rank == 1:
        breakpoint()


def loses_its_folder():
    if rank == 1:
        Path("folder").write_text(os.environ["RANKWARDEN_RANK_DIR"])
        while not Path("removed").exists():
            time.sleep(0.05)
    train()
    if rank == 1:
        time.sleep(999)


def dies_during_a_checkpoint():
    if rank == 0:
        torch.save(torch.ones(50_000), "model.pt")
        # Its peer is named within this gap between two files.
        while not list(Path().glob("state/rankwarden/*/attempt-1")):
            time.sleep(0.05)
        time.sleep(2)
        torch.save(torch.ones(50_000), "optimizer.pt")
    else:
        while not Path("model.pt").exists():
            time.sleep(0.05)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)


def joins_again():
    """With the store's old keys, rank 1 would connect to where rank 0 listened before."""
    for _ in range(3):
        dist.destroy_process_group()
        time.sleep(0.5 if rank == 0 else 0)
        dist.init_process_group("gloo")
        train()


def is_large():
    if rank == 0:
        Path("joined").touch()
        while not Path("go").exists():
            time.sleep(0.05)


if sys.argv[1] == "is_large" and os.environ["RANK"] == "0":
    data = b"x" * (1100 << 20)
dist.init_process_group("gloo")
rank = dist.get_rank()
train()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    globals()[sys.argv[1]]()
train()
dist.destroy_process_group()

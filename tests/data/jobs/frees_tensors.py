"""Prints which of its dropped tensors are still alive, with the garbage collector off."""

import gc
import os
import time
import weakref
from pathlib import Path

import rankwarden
import torch
import torch.distributed as dist

dropped = {}


def tensor(name):
    dropped[name] = weakref.ref(made := torch.ones(1, 2))
    return made


def wait_for_ticks(count):
    """Each tick of the monitor's thread touches this file."""
    heartbeat, seen = Path(os.environ["RANKWARDEN_RANK_DIR"], f"{os.getpid()}.python"), set()
    while len(seen) <= count:
        seen.add(heartbeat.stat().st_mtime_ns)
        time.sleep(0.01)


def step(model, optimizer, number):
    batch, message = tensor(f"batch {number}"), tensor(f"message {number}")
    model(batch).sum().backward()
    optimizer.step()
    (dist.send if dist.get_rank() else dist.recv)(message, 1 - dist.get_rank())
    wait_for_ticks(6)
    for name, parameter in model.named_parameters():
        dropped[f"gradient of {name} {number}"] = weakref.ref(parameter.grad)
    optimizer.zero_grad()


def main():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint = tensor("checkpoint")
    rankwarden.protect(model, optimizer, step=0)
    del checkpoint
    gc.disable()
    for number in range(3):
        step(model, optimizer, number)
    wait_for_ticks(2)
    os.write(1, f"alive: {[name for name, it in dropped.items() if it() is not None]}\n".encode())


dist.init_process_group("gloo")
main()
dist.destroy_process_group()

"""Things that scripts do besides training, on three Gloo ranks. Rank 2 is the one at fault.

habits.py HABIT
"""

import sys
import threading
import time

import torch
import torch.distributed as dist


def all_reduce(elements=1, group=None):
    dist.all_reduce(torch.ones(elements), group=group)  # marks: reduces


def finishes():
    all_reduce()


def sleeps():
    if rank == 2:
        time.sleep(999)
    all_reduce()


def starts_again():
    """The second world's subgroup has the first one's name, with other ranks and other sizes."""
    for world, members in enumerate([[0, 1], [1, 2]]):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file:store-{world}", rank=rank, world_size=3)
        group = dist.new_group(members)
        if rank in members:
            all_reduce(world + 1, group)
    sleeps()


def waits_on_a_handle():
    if rank == 1:
        dist.irecv(torch.ones(1), 2).wait()
    sleeps()


def passes_along():
    """A pipeline, with no collective."""
    for step in range(20):
        if (rank, step) == (2, 10):
            time.sleep(999)
        data = torch.ones(1)
        if rank != 1:
            dist.recv(data, (rank - 1) % 3)
        dist.send(data, (rank + 1) % 3)
        if rank == 1:
            dist.recv(data, 0)


def listens_meanwhile():
    """A receive that is posted early is no wait."""
    if rank == 2:
        _stop = dist.irecv(torch.ones(1), 0)
    sleeps()


def fetch_sample(index):
    if (rank, index) == (2, 3):
        time.sleep(999)  # marks: fetches
    return index


def loads_data():
    for _ in torch.utils.data.DataLoader(range(9), None, num_workers=2, collate_fn=fetch_sample):
        all_reduce()


def disagrees():
    if rank == 2:
        dist.broadcast(torch.ones(1), 0)  # marks: broadcasts
    all_reduce()


def wraps_errors():
    if rank == 2:
        threading.Thread(target=time.sleep, args=[999]).start()
        dist.destroy_process_group()
        raise ValueError("a bad batch")
    try:
        all_reduce()
    except RuntimeError as error:
        raise Exception("the step failed") from error


def prints():
    if rank == 2:
        print("x" * 1_000_000)
    all_reduce()


dist.init_process_group("gloo")
rank = dist.get_rank()
all_reduce()
globals()[sys.argv[1]]()
dist.destroy_process_group()

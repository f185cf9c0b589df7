"""One rank, which takes its place from where its first argument says.

one_rank.py torchrun | mpi-variables PORT | mpi-init PORT
"""

import os
import sys

import torch.distributed as dist

from loop import train


def place_from_mpi(source):
    if source == "mpi-variables":
        return int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


if sys.argv[1] == "torchrun":
    dist.init_process_group("gloo")
else:
    rank, size = place_from_mpi(sys.argv[1])
    dist.init_process_group("gloo", f"tcp://localhost:{sys.argv[2]}", rank=rank, world_size=size)
train()
dist.destroy_process_group()

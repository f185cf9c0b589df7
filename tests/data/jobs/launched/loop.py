"""A training loop on Gloo, for a rank that has joined its process group."""

import os

import torch
import torch.distributed as dist

from faults import NextFault

STEPS = 8


def train():
    fault, rank, total = NextFault(), dist.get_rank(), 0
    for step in range(STEPS):
        fault.at_step(step, rank)
        dist.all_reduce(gradient := torch.ones(1))
        total += int(gradient)
    os.write(1, f"rank {rank} of {dist.get_world_size()} finished with {total}\n".encode())

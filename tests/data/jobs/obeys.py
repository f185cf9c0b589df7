"""All-reduces until told otherwise: each rank does what the file ORDERS/RANK says, once.

    obeys.py BACKEND ORDERS [RANKS (spawn | fork)]

With RANKS it starts that many by itself. On NCCL all ranks share the first GPU.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

backend, orders = sys.argv[1], Path(sys.argv[2])


def train(rank, ranks):
    if backend == "nccl":
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_RAS_ADDR=f"localhost:{28028 + rank}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda:0" if backend == "nccl" else "cpu")
    eager = {"device_id": device} if backend == "nccl" else {}
    dist.init_process_group(backend, rank=rank, world_size=ranks, **eager)
    # One write: under torchrun, print writes in pieces, and the ranks share their output.
    os.write(1, f"PYTHONPATH is {os.environ.get('PYTHONPATH')}\n".encode())
    while True:
        order, path = "", orders / str(rank)
        if path.exists() and (order := path.read_text()):
            path.unlink()
        if order == "sleep":
            time.sleep(999)  # marks: sleep
        if order == "raise":
            raise ValueError(f"a bad batch, says {os.environ['SITE_CODE']}")  # marks: raise
        if order == "ecc":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        flag = torch.tensor([float(order == "finish")], device=device)
        dist.all_reduce(flag)
        if flag.item():
            break
        time.sleep(0.05)
    dist.destroy_process_group()


def spawn(ranks):
    torch.multiprocessing.spawn(train, (ranks,), ranks)


def fork(ranks):
    context = torch.multiprocessing.get_context("fork")
    children = [context.Process(target=train, args=(rank, ranks)) for rank in range(ranks)]
    for child in children:
        child.start()
    sys.exit(max(child.join() or child.exitcode for child in children))


if __name__ == "__main__":
    if sys.argv[3:]:
        {"spawn": spawn, "fork": fork}[sys.argv[4]](int(sys.argv[3]))
    else:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

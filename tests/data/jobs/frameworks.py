"""Other ways to use NCCL, on one shared GPU. In the first attempt, rank 2 sleeps before step 7.

frameworks.py (fsdp | graph | ring | jax)
"""

import os
import sys
import time

import one_gpu

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
one_gpu.share()


def pytorch():
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(0)
    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    return torch, dist


def fsdp():
    torch, dist = pytorch()
    from torch.distributed.fsdp import fully_shard

    net = torch.nn.Sequential(*(torch.nn.Linear(64, 64, device="cuda") for _ in range(3)))
    for module in [*net, net]:
        fully_shard(module)
    while True:
        net(torch.ones(8, 64, device="cuda")).sum().backward()
        yield torch.cuda.synchronize()


def graph():
    """One all-reduce before the capture, and one in each replay."""
    torch, dist = pytorch()
    values = torch.zeros(1024, device="cuda")
    dist.all_reduce(values)
    torch.cuda.synchronize()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        dist.all_reduce(values)
    try:
        while True:
            captured.replay()
            yield torch.cuda.synchronize()
    finally:
        captured.reset()  # NCCL does not destroy a communicator that a graph still uses


def ring():
    torch, dist = pytorch()
    ours, theirs = torch.ones(1024, device="cuda"), torch.empty(1024, device="cuda")
    send = dist.P2POp(dist.isend, ours, (rank + 1) % ranks)
    receive = dist.P2POp(dist.irecv, theirs, (rank - 1) % ranks)
    while True:
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        yield torch.cuda.synchronize()


def jax():
    """One all-reduce in each step."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    master = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(master, ranks, rank, [0], coordinator_bind_address=master)
    total = jax.pmap(lambda x: jax.lax.psum(x, "ranks"), axis_name="ranks")
    while True:
        assert total(jax.numpy.ones((1, 1024)))[0, 0] == ranks
        yield


steps = {"fsdp": fsdp, "graph": graph, "ring": ring, "jax": jax}[sys.argv[1]]()
for step in range(1, 9):
    if (step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (7, 2, "0"):
        with open("fault", "w") as file:
            file.write(str(time.time()))
        time.sleep(999)  # marks: sleeps
    next(steps)
steps.close()
if sys.argv[1] != "jax":
    sys.modules["torch.distributed"].barrier()
    sys.modules["torch.distributed"].destroy_process_group()

"""Calls that differ between three ranks and are allowed to, on NCCL, with groups made twice."""

import os

import torch
import torch.distributed as dist

import one_gpu

RANKS, ROUNDS = 3, 3
rank = int(os.environ["RANK"])


def ones(count, dtype=None):
    return torch.ones(count, device="cuda", dtype=dtype)


def differing_calls(pair):
    uneven = lambda: [ones(n + 1) for n in range(RANKS)]
    dist.all_gather(uneven(), ones(rank + 1))
    dist.reduce_scatter(ones(rank + 1), uneven())
    sent = list(range(RANKS))
    dist.all_to_all_single(ones(rank * RANKS), ones(sum(sent)), [rank] * RANKS, sent)
    dist.all_gather_object([None] * RANKS, "x" * (rank * 100))
    dist.gather_object("y" * rank, [None] * RANKS if rank == 1 else None, dst=1)
    dist.broadcast_object_list([{"a": 1}], src=2)
    dist.scatter(ones(4), [ones(4)] * RANKS if rank == 0 else None)
    # The same bytes, as other types.
    dist.broadcast(ones(8, torch.bfloat16) if rank else ones(4), src=0)
    dist.all_reduce(ones(0))
    dist.reduce(ones(5), dst=2)
    with dist._coalescing_manager():
        for count in (3, 70000, 9):
            dist.all_reduce(ones(count))
    send = dist.P2POp(dist.isend, ones(5), (rank + 1) % RANKS)
    receive = dist.P2POp(dist.irecv, ones(5), (rank - 1) % RANKS)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    if rank != 1:
        dist.all_reduce(ones(3), group=pair)


def train(*layers, is_uneven):
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), *layers).cuda()
    model = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    with model.join(enable=is_uneven):
        for _ in range(3 + rank * is_uneven):
            model(torch.randn(2 + rank, 4, device="cuda")).sum().backward()


one_gpu.share()
for is_eager in (False, True):
    store = dist.FileStore(f"store-{is_eager}", RANKS)
    device = torch.device("cuda:0") if is_eager else None
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS, device_id=device)
    pair = dist.new_group([0, 2])
    for _ in range(ROUNDS):
        differing_calls(pair)
    if is_eager:
        train(torch.nn.SyncBatchNorm(4), is_uneven=False)
    else:
        train(is_uneven=True)
    dist.barrier()
    dist.destroy_process_group()
print("trained")

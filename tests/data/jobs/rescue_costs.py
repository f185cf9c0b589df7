"""rescue_costs.py BACKEND overhead host|gpu, or BACKEND copy GB: notes times for a benchmark."""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rankwarden
import torch
import torch.distributed as dist
from _rankwarden.rescue.session import close_current
from torch import nn

import one_gpu
import strikes

STEP_SECONDS, TURNS, STEPS = 0.1, 8, 10


def overhead(bottleneck):
    """Rank 1 only keeps rank 0's records, so that it takes no turns on their shared GPU."""
    width, rows = (1024, 4096) if bottleneck == "gpu" else (32, 8)
    # As many parameter tensors as GPT-2 has.
    net = nn.Sequential(*(nn.Linear(width, width) for _ in range(74)), nn.Dropout()).to(device)
    model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    on_host = dist.new_group(backend="gloo")

    def step(rows, pause):
        began = time.perf_counter()
        with model.no_sync():
            loss = model(torch.randn(rows, width, device=device)).sum()
            loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        loss.item()
        time.sleep(pause)
        return time.perf_counter() - began

    steps, pause = range(STEPS if dist.get_rank() == 0 else 0), 0
    dist.barrier(on_host)
    for _ in range(3):
        seconds = min((step(rows, 0) for _ in steps), default=STEP_SECONDS)
        if bottleneck == "gpu":
            rows = round(rows * STEP_SECONDS / seconds / 64) * 64
        else:
            pause = max(0, STEP_SECONDS - seconds)
    for turn in range(2 * TURNS):
        if is_protected := turn % 4 in (1, 2):
            rankwarden.protect(model, optimizer, extra={"scheduler": scheduler}, step=0)
        seconds = [step(rows, pause) for _ in steps][2:]
        strikes.note("timed", is_protected=is_protected, seconds=seconds)
        dist.barrier(on_host)
        close_current()


def copy(gigabytes):
    """Weights and AdamW's two moments. The first attempt fails, and the second restores them."""
    width = int((float(gigabytes) * 1e9 / 3 / 4 / 50) ** 0.5)
    model = nn.Sequential(*(nn.Linear(width, width, False, device) for _ in range(50)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    began = time.perf_counter()
    if rankwarden.protect(model, optimizer).is_rescued:
        return strikes.note("restored", seconds=time.perf_counter() - began)
    for _ in range(2):
        model(torch.ones(1, width, device=device)).sum().backward()
        optimizer.step()
    model(torch.ones(1, width, device=device)).sum().item()
    moments = [it for state in optimizer.state.values() for it in state.values() if it.dim()]
    strikes.note("plain", **plain_copy([*(it.detach() for it in model.parameters()), *moments]))
    folder = Path(os.environ["RANKWARDEN_RESCUE_DIR"], "attempt-1")
    began = time.perf_counter()
    (folder / "request.json").write_text(
        '{"is_planned":false,"distrusted_ranks":[],"refusal":null}'
    )
    while not list(folder.glob("copy-*")) and time.perf_counter() < began + 60:
        time.sleep(0.005)
    strikes.note("saved", seconds=time.perf_counter() - began)
    sys.exit(1)


def plain_copy(tensors):
    began = time.perf_counter()
    targets = [torch.empty(it.shape, pin_memory=it.is_cuda) for it in tensors]
    allocated = time.perf_counter()
    for target, tensor in zip(targets, tensors, strict=True):
        target.copy_(tensor, non_blocking=True)
    tensors[0].sum().item()
    times = {"allocating": allocated - began, "copying": time.perf_counter() - allocated}
    return {"bytes": sum(it.nbytes for it in tensors), "writing": plain_write(targets), **times}


def plain_write(tensors):
    """Into files in memory, which outlive the process, with a thread for each core."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write = lambda n: Path(folder, str(n)).write_bytes(tensors[n].numpy().data)
        began = time.perf_counter()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(write, range(len(tensors))))
        return time.perf_counter() - began


backend, part, *arguments = sys.argv[1:]
device = torch.device("cuda:0" if backend == "nccl" else "cpu")
if backend == "nccl":
    one_gpu.share()
dist.init_process_group(backend)
{"overhead": overhead, "copy": copy}[part](*arguments)
dist.destroy_process_group()

"""DDP with a data loader, subgroups and checkpoints, and a fault in the first attempt.

    ddp.py BACKEND FAULT RANK

On NCCL all ranks share the first GPU. The file `fault` gets the time at which the fault fired.
With SHORT it has fewer steps. Under NVIDIA's ft_launcher it sends a heartbeat after each step.
"""

import ctypes
import hashlib
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import one_gpu

backend, fault, culprit = sys.argv[1], sys.argv[2], int(sys.argv[3])
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if backend == "nccl":
    one_gpu.share()
monitor = None
if "FT_RANK_MONITOR_IPC_SOCKET" in os.environ:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()

STEPS, FAULT_STEP, SAVE_EVERY = (6, 5, 3) if "SHORT" in os.environ else (20, 13, 5)
STEPS = int(os.environ.get("STEPS", STEPS))
device = torch.device("cuda:0" if backend == "nccl" else "cpu")
first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
timeout = timedelta(seconds=float(os.environ.get("COLLECTIVE_TIMEOUT", 600)))
if (fault, rank, first_attempt) == ("never-starts", culprit, True):
    Path("fault").write_text(str(time.time()))
    time.sleep(999)  # marks: never-starts
# The others wait until the culprit is in its place, which slow imports can delay.
while fault == "never-starts" and first_attempt and not Path("fault").exists():
    time.sleep(0.01)
dist.init_process_group(
    os.environ.get("BACKENDS", backend), timeout=timeout if backend == "nccl" else None
)
if (fault, rank, first_attempt) == ("misses-group", culprit, True):
    time.sleep(999)  # marks: misses-group
rows = [dist.new_group([a, a + 1], timeout) for a in range(0, ranks, 2)]
columns = [dist.new_group(list(range(a, ranks, 2)), timeout) for a in range(2)]

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
net.to(device)
done = 0
if Path("checkpoint").exists():
    done, weights = torch.load("checkpoint")
    net.load_state_dict(weights)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
model(torch.zeros(1, 8, device=device)).sum().backward()  # settles the order of DDP's buckets
data = torch.randn(STEPS, 16, 8, generator=torch.Generator().manual_seed(rank))
loader = torch.utils.data.DataLoader(data[done:], batch_size=None, num_workers=1)


def write_slowly(seconds):
    with open("big-checkpoint", "wb", buffering=0) as file:
        for _ in range(seconds * 5):
            file.write(bytes(16384))
            time.sleep(0.2)


def fires(*kinds):
    if fault not in kinds or (step, rank, first_attempt) != (FAULT_STEP, culprit, True):
        return False
    if backend == "nccl":
        torch.cuda.synchronize()
    Path("fault").write_text(str(time.time()))
    return True


for step, batch in enumerate(loader, done + 1):
    if fires("killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fires("stopped"):
        os.kill(os.getpid(), signal.SIGSTOP)
    if fires("raises"):
        raise ValueError("a bad batch")  # marks: raises
    if fires("quits"):
        sys.exit(0)
    if fires("sleeps"):
        time.sleep(999)  # marks: sleeps
    if fires("holds-gil"):
        ctypes.PyDLL(None).sleep(999)  # marks: holds-gil
    if (fault, rank) == ("straggles", culprit):
        if not Path("fault").exists():
            Path("fault").write_text(str(time.time()))
        time.sleep(0.4)
    if fires("exhausts"):
        torch.empty(1 << 40, device=device)
    if fires("asserts"):
        torch.ones(2, device=device)[torch.tensor([9], device=device)].item()
    if fires("checkpoints"):
        write_slowly(int(os.environ["CHECKPOINT_SECONDS"]))

    batch = batch.to(device)
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    if fires("sticks-in-item"):
        torch.cuda._sleep(1 << 42)
    loss.item()

    # On NCCL nothing here waits for the GPU, so the hosts run ahead through all the rounds.
    metric = torch.ones(1024, device=device)
    if fires("cascade"):
        time.sleep(999)  # marks: cascade
    if fires("nan"):
        metric[7] = float("nan")
    if fires("sticks"):
        torch.cuda._sleep(1 << 42)
    if fires("cannot-send"):
        os.environ["STALL_SENDS"] = "1"
    groups = [rows[rank // 2], columns[rank % 2]]
    if fires("swaps") or (fault, step, rank) == ("swaps", FAULT_STEP, 3 - culprit):
        groups.reverse()
    for group in groups * 3:
        dist.all_reduce(metric, group=group)
    if step == FAULT_STEP:
        dist.broadcast(metric.clone(), src=1 if fires("other-root") else 0)
    if step == FAULT_STEP:
        dist.all_reduce(torch.ones(1 << (20 if fires("mismatch") else 22), device=device))
    assert metric[0].item() == ranks**3

    if monitor:
        monitor.send_heartbeat()
    if step % SAVE_EVERY == 0 and rank == 0:
        torch.save((step, net.state_dict()), "checkpoint.new")
        os.replace("checkpoint.new", "checkpoint")

if rank == 0:
    values = torch.nn.utils.parameters_to_vector(net.parameters()).tolist()
    print("resumed at", done, "weights", hashlib.sha256(repr(values).encode()).hexdigest()[:16])
dist.destroy_process_group()

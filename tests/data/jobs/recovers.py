"""DDP that notes when it gets to its first collective and its first step, and dies on request.

    recovers.py BACKEND

Each attempt trains until rank 1 finds the file `end-RESTARTS`, which may name a fault for it. The
file `fault` gets the time at which that fired. On NCCL all ranks share the first GPU.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

ahead = [name for name in ["torch", "torch._dynamo"] if name in sys.modules]
backend, rank = sys.argv[1], int(os.environ["RANK"])
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
if backend == "nccl":
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_RAS_ADDR=f"localhost:{28028 + rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

device = torch.device("cuda:0" if backend == "nccl" else "cpu")
dist.init_process_group(backend)
dist.all_reduce(one := torch.ones(1, device=device))
one.item()
times = {"collective": time.time()}
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def step():
    optimizer.zero_grad()
    model(torch.ones(4, 8, device=device)).square().mean().backward()
    optimizer.step()
    end = Path(f"end-{restarts}")
    is_over = rank == 1 and end.exists()
    if is_over and (fault := end.read_text()):
        Path("fault").write_text(str(time.time()))
        if fault == "raises":
            raise ValueError("a bad batch")
        if fault == "sleeps":
            time.sleep(999)
        os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    dist.all_reduce(votes := torch.tensor([float(is_over)], device=device))
    return votes.item() == 0


goes_on = step()
times["step"] = time.time()
is_watched = Path(os.environ.get("RANKWARDEN_RANK_DIR", ""), f"{os.getpid()}.python").exists()
facts = {**times, "pid": os.getpid(), "ahead": ahead, "is watched": is_watched}
Path(f"new-{rank}").write_text(json.dumps(facts))
os.replace(f"new-{rank}", f"first-step-{restarts}-{rank}")
while goes_on:
    time.sleep(0.05)
    goes_on = step()
dist.destroy_process_group()

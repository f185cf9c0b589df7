"""Data-parallel PyTorch on Gloo that tells saboteur.c where it is. See campaign/faults.py.

Its checkpoints have the form of the demo trainer's.
"""

import atexit
import ctypes
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, CHECKPOINT_EVERY = int(sys.argv[1]), 50
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# Every other rank hangs with the GIL in its hand.
saboteur = getattr((ctypes.PyDLL if rank % 2 else ctypes.CDLL)(None), "pass")


def reach(point):
    if saboteur(point.encode()):
        raise ValueError(f"a bad batch in attempt {attempt}")


reach("rendezvous")
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
atexit.register(reach, "exit")
reach("rendezvous")
checkpoint = Path("checkpoints/rank-0.json")
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0}
weights = torch.tensor(state.get("weights", [0.0] * 8), requires_grad=True)

for step in range(state["step"] + 1, STEPS + 1):
    batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * 128 + rank))
    loss = (batch @ weights - batch.sin().sum(1)).square().mean()
    (gradient,) = torch.autograd.grad(loss, weights)
    reach("collective")
    dist.all_reduce(gradient)
    weights.data -= 0.001 * gradient
    if step % CHECKPOINT_EVERY == 0:
        if rank == 0:
            checkpoint.parent.mkdir(exist_ok=True)
            Path("new").write_text(json.dumps({"step": step, "weights": weights.tolist()}))
        reach("checkpoint")
        if rank == 0:
            os.replace("new", checkpoint)
    reach("step")
dist.barrier()
dist.destroy_process_group()

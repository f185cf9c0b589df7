"""A DDP script that loses at most one step to a fault. The two lines for that are marked.

rankwarden run --nproc-per-node 2 --max-restarts 3 examples/rescue.py --kill-at 70
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import rankwarden  # 1
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", type=Path, help="a file that all ranks can read")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--kill-at", type=int, help="the last rank is killed once, after so many steps")
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, is_first_attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

torch.manual_seed(rank)
net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1)).to(device)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

# Keep your checkpoints. They are used whenever nothing newer can be rescued.
parts, done = {"net": net, "optimizer": optimizer, "scheduler": scheduler}, 0
if args.checkpoint and args.checkpoint.exists():
    done, saved = torch.load(args.checkpoint, device)
    for name, part in parts.items():
        part.load_state_dict(saved[name])

run = rankwarden.protect(model, optimizer, extra={"scheduler": scheduler}, step=done)  # 2
if rank == 0:
    print(f"starting after step {run.step}", flush=True)

for step in range(run.step, args.steps):
    if step == args.kill_at and is_first_attempt and rank == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    batch = torch.randn(64, 8, device=device)
    loss = nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    if args.checkpoint and (step + 1) % 50 == 0 and rank == 0:
        new = args.checkpoint.with_suffix(".new")
        torch.save((step + 1, {name: part.state_dict() for name, part in parts.items()}), new)
        new.replace(args.checkpoint)

if rank == 0:
    values = nn.utils.parameters_to_vector(net.parameters()).tolist()
    print("weights", hashlib.sha256(repr(values).encode()).hexdigest()[:16])
dist.destroy_process_group()

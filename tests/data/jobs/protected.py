"""A training loop with `rankwarden.protect`, dropout, a scheduler and gradient accumulation.

Its batches come from the global random generators, so any state that is restored wrongly shows in
the digest that each rank notes at its end.
"""

import argparse
import contextlib
import os
import random
import time
from datetime import timedelta
from pathlib import Path

import numpy
import rankwarden
import torch
import torch.distributed as dist
from torch import nn

import one_gpu
import strikes

parser = argparse.ArgumentParser()
parser.add_argument("--kind", choices=["ddp", "hsdp", "fsdp"], default="ddp")
parser.add_argument("--backend", default="gloo")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--width", type=int, default=33)
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--checkpoint-every", type=int, default=0)
parser.add_argument("--export-every", type=int, default=0, help="the last rank saves alone")
parser.add_argument("--evaluate", choices=["no-grad", "as-training"], help="after each third step")
parser.add_argument("--step-seconds", type=float, default=0)
parser.add_argument("--slow-batch", type=int, help="the batch after this step takes 3 s")
parser.add_argument("--workers", type=int, default=0, help="of a DataLoader that only idles")
parser.add_argument("--timeout", type=float, default=600)
parser.add_argument(
    "--gate", type=int, help="steps are slow from this one, until a file `open` exists"
)
for switch in ["fused", "amp", "batch-norm", "logs", "runs-ahead", "finally", "compile", "same"]:
    parser.add_argument(f"--{switch}", action="store_true")
parser.add_argument("--attributes", action="store_true", help="the model keeps a cache and a slice")
parser.add_argument("--counts-on", type=int, help="this rank's model counts its calls")
parser.add_argument("--other-batches", action="store_true", help="after a restart")
args = parser.parse_args()


class Cursor:
    """Like a data loader, it moves before the forward pass, and differs between ranks."""

    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class KeepsCache(nn.Module):
    def forward(self, hidden):
        if not hasattr(self, "cache"):
            self.cache = torch.linspace(0, 1, args.width, device=device)
        return hidden + self.cache


class KeepsSlice(nn.Module):
    def forward(self, hidden):
        self.column = hidden[:, :1]
        return hidden.tanh() * self.column


def wrap(net):
    if args.kind == "ddp":
        return nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.005)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape, names = ((2, size // 2), ("r", "s")) if args.kind == "hsdp" else ((size,), ("s",))
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    for module in [net[0], net[-1], net]:
        fully_shard(module, mesh=mesh)
    return net


def generators():
    cuda = torch.cuda.get_rng_state() if device.type == "cuda" else None
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state(), cuda


def local_state():
    return [getattr(it, "_local_tensor", it) for it in [*net.parameters(), *net.buffers()]]


def save_checkpoint(step):
    states = {name: it.state_dict() for name, it in {**extra, "optimizer": optimizer}.items()}
    reach("checkpoint")
    torch.save((local_state(), states, generators()), f"checkpoint-{step}-{rank}")
    dist.barrier()
    if rank == 0:
        Path(f"whole-{step}").touch()


def load_checkpoint():
    step = max((int(it.name[6:]) for it in Path().glob("whole-*")), default=0)
    if not step:
        return 0
    if args.kind == "ddp":
        # Only this gives DDP the buckets that it has after its first step.
        model(torch.zeros(2, 8, device=device)).sum().backward()
        optimizer.zero_grad()
    tensors, states, rng = torch.load(f"checkpoint-{step}-{rank}", weights_only=False)
    with torch.no_grad():
        for tensor, saved in zip(local_state(), tensors, strict=True):
            tensor.copy_(saved)
    for name, it in {**extra, "optimizer": optimizer}.items():
        it.load_state_dict(states[name])
    random.setstate(rng[0])
    numpy.random.set_state(rng[1])
    torch.set_rng_state(rng[2])
    if device.type == "cuda":
        torch.cuda.set_rng_state(rng[3])
    return step


def train_step():
    for at["micro"] in range(args.accumulate):
        reach("start")
        # Like a stream that starts over in each attempt.
        cursor.position += run.step + 1 if args.other_batches else 1
        noise = random.random() + numpy.random.rand() + cursor.position / 100
        batch = torch.randn(6, 8, device=device) + noise
        is_last = at["micro"] == args.accumulate - 1
        with contextlib.nullcontext() if is_last or args.kind != "ddp" else model.no_sync():
            loss = model(batch).square().mean()
            reach("loss")
            overflows = args.amp and at["step"] % 5 == 3
            scaler.scale(loss * (float("inf") if overflows else 1)).backward()
        # A shared GPU may otherwise not have begun this short step when its fault strikes.
        if not is_last and not args.runs_ahead:
            loss.item()
    at["micro"] = None
    reach("reduced")
    scaler.step(optimizer)
    reach("stepped")
    scaler.update()
    if args.evaluate and at["step"] % 3 == 0:
        evaluate()
    scheduler.step()
    optimizer.zero_grad()
    reach("end")
    if args.logs:
        dist.all_reduce(loss.detach())
    if not args.runs_ahead:
        loss.item()


def evaluate():
    """It draws random numbers and moves the buffers, and the scheduler's step is still due."""
    # Otherwise DDP reduces the next batch's gradients too, which a checkpoint cannot reproduce.
    no_sync = model.no_sync() if args.kind == "ddp" else contextlib.nullcontext()
    with torch.set_grad_enabled(args.evaluate == "as-training"), no_sync:
        first = model(torch.randn(6, 8, device=device)).sum().item()
        if device.type == "cuda":
            # The step's buffers reach their backup a moment after the GPU has computed them.
            time.sleep(0.3)
        reach("evaluation")
        second = model(torch.randn(6, 8, device=device)).sum().item()
    if args.kind != "ddp":
        net.reshard()
    strikes.note("evaluated", step=at["step"], result=first + second)


def reach(phase):
    strikes.reach(phase, at["step"], at["micro"])


def reach_in_forward(_module, _inputs, output):
    if at["micro"] is None:
        return
    reach("forward")
    output.register_hook(lambda _: reach("backward"))


device = torch.device("cuda:0" if args.backend == "nccl" else "cpu")
if device.type == "cuda":
    one_gpu.share()
    torch.cuda.set_device(device)
    # A kernel that is first loaded behind a stuck one would block the host.
    torch.cuda._sleep(1)
dist.init_process_group(args.backend, timeout=timedelta(seconds=args.timeout))
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
norm = nn.BatchNorm1d(args.width) if args.batch_norm else nn.Identity()
layers = [nn.Linear(8, args.width), norm, nn.Dropout(0.3), nn.Linear(args.width, args.width)]
activation = nn.Sequential(KeepsCache(), KeepsSlice()) if args.attributes else nn.Tanh()
if rank == args.counts_on:
    activation.calls = 0
    activation.register_forward_pre_hook(lambda it, _: setattr(it, "calls", it.calls + 1))
net = nn.Sequential(*layers, activation, nn.Linear(args.width, 4)).to(device)
model = wrap(net)
if args.compile:
    model = torch.compile(model, backend="eager")
optimizer = torch.optim.AdamW(
    net.parameters(), 0.01, **{"fused" if args.fused else "foreach": True}
)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10**6, pct_start=1e-5)
scaler = torch.amp.GradScaler(device.type, growth_interval=2, enabled=args.amp)
cursor = Cursor(0 if args.same else 100 * rank)
extra = {"scheduler": scheduler, "cursor": cursor, **({"scaler": scaler} if args.amp else {})}
if args.workers:
    idle = iter(torch.utils.data.DataLoader(range(99), num_workers=args.workers))
for seed in (random.seed, numpy.random.seed, torch.manual_seed):
    seed(1 + rank)
strikes.poisoned.append(net[0].weight)
at = {"step": 0, "micro": None}
done = load_checkpoint()
strikes.reach("before-protect")
dist.barrier()
strikes.watch_files()
run = rankwarden.protect(model, optimizer, extra=extra, step=done)
folder = os.environ.get("RANKWARDEN_RESCUE_DIR")
strikes.note("resumed", step=run.step, is_rescued=run.is_rescued, size=size, folder=folder)
strikes.reach("after-protect")
if not args.compile:
    net[3].register_forward_hook(reach_in_forward)
optimizer.register_step_pre_hook(lambda *_: reach("optimizer"))
try:
    at["step"] = run.step
    while at["step"] < args.steps:
        at["step"] += 1
        train_step()
        if rank == 0 and args.step_seconds:
            strikes.note("finished", step=at["step"])
        if args.export_every and at["step"] % args.export_every == 0 and rank == size - 1:
            torch.save(net.state_dict(), f"export-{at['step']}")
            strikes.note("exported", step=at["step"], digest=strikes.digest(net, optimizer))
        if args.checkpoint_every and at["step"] % args.checkpoint_every == 0:
            save_checkpoint(at["step"])
        # A test has a long time to stop the job, and a short wait for its end.
        is_open = args.gate and (at["step"] < args.gate or os.path.exists("open"))
        time.sleep(3 if at["step"] == args.slow_batch else 0 if is_open else args.step_seconds)
    strikes.note("ended", digest=strikes.digest(net, optimizer), step=at["step"])
    dist.barrier()
except BaseException:
    if getattr(args, "finally"):
        dist.destroy_process_group()
    raise
dist.destroy_process_group()

"""A healthy DDP job on Gloo that pauses as `plan.json` says. See campaign/healthy.py.

The file `began-N` appears when episode N begins, and `ended-N` has its length on both clocks.
"""

import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

COMPILER = """
import sys, time
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    burst = time.process_time() + 0.3
    while time.process_time() < burst:
        pass
    time.sleep(0.8)
"""


def ticks(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
        time.sleep(0.2)


def checkpoint(seconds):
    with open("checkpoint", "wb", buffering=0) as file:
        for _ in ticks(seconds):
            file.write(bytes(16384))


def upload(seconds):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as near, server.accept()[0] as far:
            for _ in ticks(seconds):
                near.sendall(bytes(32768))
                far.recv(32768, socket.MSG_WAITALL)


def compilation(seconds):
    subprocess.check_call([sys.executable, "-I", "-c", COMPILER, str(seconds)])


@torch.no_grad()
def evaluation(seconds):
    for _ in ticks(seconds):
        batch = torch.frombuffer(bytearray(Path("samples").read_bytes()), dtype=torch.float32)
        net(batch.view(-1, 8)[:64])


def starvation(seconds):
    """Computes on what a hog leaves of one core. In a thread, as a priority cannot be raised."""

    def compute():
        os.sched_setaffinity(0, [plan["core"]])
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(1000))

    thread = threading.Thread(target=compute)
    thread.start()
    thread.join()


def hinted_sleep(seconds):
    hint = Path(os.environ["RANKWARDEN_RANK_DIR"], "phase")
    hint.write_text("remote-checkpoint 10m")
    time.sleep(seconds)
    hint.write_text("")


def uneven_steps(seconds):
    end = time.monotonic() + seconds
    goes_on = torch.ones(1)
    while goes_on.item():
        time.sleep(dice.random() ** 3 * plan["stall"] / 2)
        step()
        goes_on.fill_(time.monotonic() < end)
        dist.broadcast(goes_on, 0)


def step():
    batch = torch.randn(16, 8)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
    optimizer.step()


class Descent:
    """torch.optim would import the compiler, which takes longer than all of this job's work."""

    def zero_grad(self):
        net.zero_grad()

    @torch.no_grad()
    def step(self):
        for weight in net.parameters():
            weight -= 0.01 * weight.grad


sleep = common_sleep = learnt_sleep = time.sleep
plan = json.loads(Path("plan.json").read_text())
dist.init_process_group("gloo")
rank = dist.get_rank()
dice = random.Random(f"{plan['seed']} {rank}")
net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
model, optimizer = torch.nn.parallel.DistributedDataParallel(net), Descent()

for number, episode in enumerate(plan["episodes"]):
    for _ in range(episode["after_steps"]):
        step()
    dist.barrier()
    began = time.monotonic(), time.time()
    if rank == episode["ranks"][0]:
        Path(f"began-{number}").touch()
    if rank in episode["ranks"]:
        globals()[episode["pause"]](episode["seconds"])
    if rank == episode["ranks"][0]:
        lengths = time.monotonic() - began[0], time.time() - began[1]
        Path(f"ended-{number}").write_text(json.dumps(lengths))
step()
dist.barrier()
dist.destroy_process_group()

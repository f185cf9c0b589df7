"""Runs the training jobs that several suites share."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from support.paths import JOBS
from support.system import free_port
from support.waiting import PATIENCE


def run_ranks(size, command, patience=PATIENCE):
    """Runs ranks without any launcher. All must succeed; returns what rank 0 printed."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    outs, errs = ([tempfile.TemporaryFile("w+") for _ in range(size)] for _ in range(2))
    places = [{"RANK": str(rank), "WORLD_SIZE": str(size)} for rank in range(size)]
    ranks = [
        subprocess.Popen(command, env=os.environ | job | place, stdout=out, stderr=err)
        for place, out, err in zip(places, outs, errs, strict=True)
    ]
    deadline = time.monotonic() + patience
    while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    for rank, *files in zip(ranks, outs, errs, strict=True):
        rank.kill()
        rank.wait()
        for file in files:
            file.seek(0)
    said = "".join(f"rank {rank}: {err.read()[-500:]}\n" for rank, err in enumerate(errs))
    assert codes == [0] * size, f"{said}{codes}"
    return outs[0].read()


def ddp(backend, fault, rank, *flags):
    """The arguments that run jobs/ddp.py on four ranks."""
    job = [JOBS / "ddp.py", backend, fault, rank]
    return ["run", "--nproc-per-node", 4, "--max-restarts", 3, *flags, *job]


# What each fault that comm-lib injects into its example must come to. Operation 50 lies between
# the checkpoints, and 90 after the last: a skip before a checkpoint would spoil it unnoticed.
INJECTED = {
    "delay=1s:rank=1,op=50": [],
    "crash:rank=3,op=50": [("crashed", [3], "restart")],
    "nan:rank=1,op=50": [("nan", [1], "restart")],
    "skip:rank=2,op=90": [("absent", [2], "restart")],
    "stall:rank=1,op=50,peer=2,step=0": [("link", [1, 2], "restart")],
}


def train_with(start, example, fault, **env):
    """Runs comm-lib's example to its end, and returns the run and its last line."""
    env |= {"RANKWARDEN_FAULT": fault and f"{fault},attempt=1", "TORCH_NCCL_NAN_CHECK": "1"}
    flags = ["--nproc-per-node", 4, "--max-restarts", 1, "--stall-timeout", "3s"]
    run = start("run", *flags, "--", *example, env=env).finish()
    assert run.err.count("injected the fault") == bool(fault), run.err
    return run, [line for line in run.out.splitlines() if line.startswith("step")][-1]


def place_of(fault, job="ddp.py"):
    """The file and line at which a job plants `fault`."""
    lines = (JOBS / job).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# marks: {fault}"))
    return f"{Path(job).name}:{number} "

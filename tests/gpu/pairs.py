#!/usr/bin/env python3
"""Node checks on real NCCL, between four `run` machines that share one GPU.

    tests/gpu/pairs.py BINARY [CASE...]

Prints how long each check took. Needs a C compiler, and Python with a CUDA build of PyTorch.
Nothing else may use the GPU, because the checks compare speeds.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from runner import run_cases, versions

from support.libraries import compile_library
from support.run import Run
from support.system import free_port
from support.waiting import wait_for

ROUND_SECONDS = 30
# The settings come from the script. In its first two attempts the ranks wait for each other.
SCRIPT = """
import os, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["NCCL_HOSTID"] = f"script-{rank}"
dist.init_process_group("nccl")
value = torch.ones(1, device="cuda")
dist.all_reduce(value)
if int(os.environ["RANKWARDEN_ATTEMPT"]) < 3:
    dist.recv(value, (rank + 1) % size)
print(value.item())
dist.destroy_process_group()
"""
# It stands in front of the real library, which gives all other symbols.
SLOW_NCCL = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
typedef int reduce(void *, void *, size_t, int, int, void *, void *);
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, void *comm, void *stream) {
  usleep(1000000);
  reduce *real = dlsym(dlopen("libnccl.so.2", RTLD_NOW), "ncclAllReduce");
  return real(from, to, count, type, op, comm, stream);
}
"""


def check(flags, program, variables):
    """Returns the result and the seconds of the check of a job on machines with these variables."""
    endpoint = [f"--master-port={free_port()}", "--nnodes=3:4"]
    common = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    common["PYTHON_EXEC"] = sys.executable
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            Run(
                Path(folder, str(n)),
                "run",
                *endpoint,
                f"--node-rank={n}",
                *flags,
                *program,
                env=common | own,
            )
            for n, own in enumerate(variables)
        ]
        try:
            wait_for(lambda: "testing the nodes" in runs[0].err)
            began = time.monotonic()
            (result,) = wait_for(lambda: re.findall("node check: (.*)", runs[0].err))[:1]
            seconds = time.monotonic() - began
            runs[0].finish()
            return result, seconds
        except AssertionError:
            print(runs[0].err[-3000:])
            raise
        finally:
            for run in runs:
                run.close()


def hosts():
    """NCCL refuses two ranks on one GPU, unless it takes each for a host of its own."""
    return [{"NCCL_HOSTID": f"host-{number}"} for number in range(4)]


def preflight(variables):
    return check(["--check-nodes=preflight"], ["--", sys.executable, "-c", ""], variables)


def passes(result, seconds):
    assert re.fullmatch(r"All 4 nodes passed\..* on NCCL\.", result), result
    assert seconds < ROUND_SECONDS, seconds
    return f"{result} One round took {seconds:.1f} s."


def healthy(_start):
    return passes(*preflight(hosts()))


def with_the_scripts_settings(_start):
    flags = ["--max-restarts=2", "--stall-timeout=5s", "--busy-timeout=5s"]
    return passes(*check(flags, ["--", sys.executable, "-c", SCRIPT], [{}] * 4))


def finds(variables, words):
    machines = hosts()
    machines[2] |= variables
    result, seconds = preflight(machines)
    assert re.match(rf"Node \S+/2 failed with .*{words}", result), result
    return f"{result} Two rounds took {seconds:.1f} s."


def slow(_start):
    import nvidia.nccl

    folder = f"{nvidia.nccl.__path__[0]}/lib"
    with tempfile.TemporaryDirectory() as built:
        flags = ["-Wl,--no-as-needed", f"-Wl,-rpath,{folder}", f"{folder}/libnccl.so.2"]
        library = compile_library(Path(built, "slow.so"), SLOW_NCCL, *flags)
        return finds({"RANKWARDEN_NCCL_LIBRARY": library}, "the all-reduce ran at")


CASES = {
    "healthy": healthy,
    "settings-of-the-script": with_the_scripts_settings,
    "slow-network": slow,
    "no-network": lambda _: finds({"NCCL_SOCKET_IFNAME": "missing0"}, "NCCL"),
    "lost-gpu": lambda _: finds({"CUDA_VISIBLE_DEVICES": ""}, "CUDA shows 0 of 1 GPUs"),
}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.environ["RANKWARDEN_BINARY"] = str(Path(sys.argv[1]).resolve())
    print("PyTorch {}, NCCL {}".format(*versions()), flush=True)
    chosen = [(name, CASES[name]) for name in sys.argv[2:] or CASES]
    sys.exit(not run_cases(chosen, side_by_side=2, alone=["healthy", "slow-network"]))

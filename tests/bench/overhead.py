#!/usr/bin/env python3
"""What watching costs a PyTorch job on NCCL, for each level, beside the same job under torchrun.

    tests/bench/overhead.py BINARY

Each side is a job of two ranks on one GPU. All are started, and take turns; that is done STARTS (3)
times, with TURNS (6) turns each. See docs/performance.md.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH, BATCHES, STEPS = 16, 12, 12


def proxy_seconds():
    """The CPU time of NCCL's progress threads."""
    stats = [path.read_text() for path in Path("/proc/self/task").glob("*/stat")]
    fields = [stat.rsplit(")", 1)[1].split() for stat in stats if "(NCCL Progress" in stat]
    return sum(int(it[11]) + int(it[12]) for it in fields) / os.sysconf("SC_CLK_TCK")


def rank_main(folder):
    rank = int(os.environ["RANK"])
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_RAS_ADDR="localhost:0")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_SET_THREAD_NAME="1")
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    layers = (torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16) for _ in range(8))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    data = torch.ones(1 << 17, 1024, device="cuda", dtype=torch.bfloat16)
    small = torch.zeros(1024, device="cuda")

    def timed(action, wait):
        torch.cuda.synchronize()
        began = time.perf_counter()
        action()
        if wait:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def turn():
        steps = [timed(lambda: model(data).sum().backward(), True) for _ in range(STEPS)]
        before = proxy_seconds()
        batch = lambda: [dist.all_reduce(small) for _ in range(BATCH)]
        calls = [timed(batch, False) / BATCH for _ in range(BATCHES)]
        torch.cuda.synchronize()
        proxy = (proxy_seconds() - before) / BATCH / BATCHES
        return [statistics.median(steps) * 1e3, statistics.median(calls) * 1e6, proxy * 1e6]

    with open(f"{folder}/go-{rank}") as orders, open(f"{folder}/done-{rank}", "w") as results:
        for _ in orders:
            pages = list(Path(os.environ.get("RANKWARDEN_RANK_DIR", folder)).glob("*.page"))
            print(json.dumps([bool(pages), turn()]), file=results, flush=True)
    dist.destroy_process_group()


class Side:
    def __init__(self, binary, level, folder):
        self.level, self.folder = level, folder
        for name in ["go-0", "go-1", "done-0", "done-1"]:
            os.mkfifo(f"{folder}/{name}")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        env = {
            "PYTHON_EXEC": sys.executable,
            "RANKWARDEN_WATCH_LEVEL": level or "",
            "RANKWARDEN_LOG": "off",
        }
        command = [
            *([binary, "run"] if level else torchrun),
            "--nproc-per-node=2",
            __file__,
            "--rank",
            folder,
        ]
        self.process = subprocess.Popen(command, env=os.environ | env | {"OMP_NUM_THREADS": "1"})

    def connect(self):
        self.orders = [open(f"{self.folder}/go-{rank}", "w") for rank in range(2)]
        self.results = [open(f"{self.folder}/done-{rank}") for rank in range(2)]

    def turn(self):
        for orders in self.orders:
            print(file=orders, flush=True)
        has_pages, figures = zip(*(json.loads(it.readline()) for it in self.results), strict=True)
        assert set(has_pages) == {self.level in ("light", "full")}, "the wrong side is watched"
        return [statistics.mean(pair) for pair in zip(*figures, strict=True)]

    def finish(self):
        for orders in self.orders:
            orders.close()


def spread(values, form):
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def main(binary):
    levels = {
        "Unwatched": None,
        "Unwatched, again": None,
        "`off`": "off",
        "`light`": "light",
        "`full`": "full",
    }
    turns = {name: [] for name in levels}
    for _ in range(int(os.environ.get("STARTS", 3))):
        with tempfile.TemporaryDirectory() as root:
            sides = {
                name: Side(binary, it, tempfile.mkdtemp(dir=root)) for name, it in levels.items()
            }
            for side in sides.values():
                side.connect()
                side.turn()
            for number in range(int(os.environ.get("TURNS", 6))):
                for name in list(sides)[:: -1 if number % 2 else 1]:
                    turns[name].append(sides[name].turn())
            for side in sides.values():
                side.finish()
            assert all(side.process.wait() == 0 for side in sides.values())
    print("| Side | Step, ms | Step, % more | Call, µs | Call, µs more | Proxy thread, µs |")
    print("|---|---|---|---|---|---|")
    for name, own in turns.items():
        (steps, calls, proxy), pairs = (
            zip(*own, strict=True),
            list(zip(own, turns["Unwatched"], strict=True)),
        )
        slower, longer = (
            [100 * (a[0] / b[0] - 1) for a, b in pairs],
            [a[1] - b[1] for a, b in pairs],
        )
        cells = [
            spread(steps, ".1f"),
            spread(slower, "+.1f"),
            spread(calls, ".1f"),
            spread(longer, "+.1f"),
            spread(proxy, ".0f"),
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", folder]:
            rank_main(folder)
        case [binary]:
            main(binary)
        case _:
            sys.exit(__doc__)

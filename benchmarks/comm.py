#!/usr/bin/env python3
"""comm-lib beside its peers, in one run. See docs/performance.md.

    benchmarks/comm.py FOLDER tcp|nan|host...

FOLDER holds `peers`, which is comm-lib's side, and `rankwarden`; tests/gpu/build.sh makes it. The
sides take turns, and each figure is the median of its turns, with their range. TURNS
in the environment sets their number.
"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.libraries import use_pytorchs_nccl
from support.paths import JOBS
from support.training import run_ranks

TURNS = int(os.environ.get("TURNS", 3))


def micros(body):
    began = time.perf_counter()
    body()
    return (time.perf_counter() - began) * 1e6


def gloo_side():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    for name, size, rounds in [("4KiB", 4 << 10, 2000), ("64MiB", 64 << 20, 15)]:
        buffer = torch.zeros(size // 4)
        took = median(micros(lambda b=buffer: dist.all_reduce(b)) for _ in range(rounds))
        if dist.get_rank() == 0:
            print(name, took)
    dist.destroy_process_group()


def nan_side():
    """As on our side: what the check adds to an all-reduce of one rank, which moves no data."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl")
    os.environ["TORCH_NCCL_NAN_CHECK"] = "1"
    groups = dist.new_group(), None
    types = {"f32": torch.float32, "f64": torch.float64, "f16": torch.half, "bf16": torch.bfloat16}
    types["f8"] = torch.float8_e4m3fn
    sizes = [("f32-4KiB", torch.float32, 4 << 10, 500)]
    for name, dtype, size, calls in sizes + [
        (f"{n}-1GiB", t, 1 << 30, 20) for n, t in types.items()
    ]:
        buffer = torch.zeros(size // dtype.itemsize, dtype=dtype, device="cuda")

        def batch(group, buffer=buffer, calls=calls):
            for _ in range(calls):
                dist.all_reduce(buffer, group=group)
            torch.cuda.synchronize()

        checked, plain = (median(micros(lambda g=g: batch(g)) for _ in range(21)) for g in groups)
        print(name, (checked - plain) / calls)
    dist.destroy_process_group()


def compare(title, **sides):
    """Each side prints lines of a name and microseconds."""
    figures = defaultdict(list)
    for _ in range(TURNS):
        for side, run in sides.items():
            for words in map(str.split, run().splitlines()):
                if len(words) == 2:
                    figures[words[0], side].append(float(words[1]))
    print(title)
    for (name, side), times in sorted(figures.items()):
        spread = f"({min(times):.2f} to {max(times):.2f})"
        print(f"  {name:<10} {side:<18} {median(times):>10.2f} us  {spread}", flush=True)


def main(built, which):
    peers, own = built / "peers", [sys.executable, __file__]
    if which == "tcp":
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        for ranks in (2, 4):
            compare(
                f"all-reduce of f32 on {ranks} ranks",
                ours=lambda n=ranks: run_ranks(n, [peers, "tcp"]),
                gloo=lambda n=ranks: run_ranks(n, [*own, "--gloo"]),
            )
        return
    use_pytorchs_nccl()
    if which == "nan":
        compare(
            "the NaN check",
            ours=lambda: run_ranks(1, [peers, "nan"]),
            pytorch=lambda: run_ranks(1, [*own, "--nan"]),
        )
        return
    for ranks in (1, 2):
        command = [JOBS / "share_gpu.sh", peers, "host"]
        launched = [built / "rankwarden", "run", "--nproc-per-node", str(ranks), "--", *command]
        compare(
            f"host time of one all-reduce on {ranks} ranks",
            alone=lambda n=ranks, c=command: run_ranks(n, c),
            with_the_plugin=lambda c=launched: (
                subprocess.run(c, check=True, capture_output=True, text=True).stdout
            ),
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--gloo"]:
            gloo_side()
        case ["--nan"]:
            nan_side()
        case [folder, *names] if names and set(names) <= {"tcp", "nan", "host"}:
            for name in names:
                main(Path(folder).resolve(), name)
        case _:
            sys.exit(__doc__)

#!/usr/bin/env python3
"""What watching 8 ranks at 10,000 collectives a second each costs. See docs/performance.md.

    benchmarks/sidecar.py BINARY [SECONDS]

It measures `run`, which is launcher, agent and coordinator, and its reapers. Beside it runs
torchrun, which only waits for 8 ranks, so run it with a Python that has PyTorch.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.run import Run
from support.system import free_port
from support.waiting import PATIENCE, wait_for

RANKS, RATE = 8, 10_000
# Twice the period in which the coordinator asks for the times of collectives.
WINDOW = 10
SETTLING = 6


def cpu_seconds(pids):
    """The clock is the one that clock_getcpuclockid(3) gives."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def megabytes(pids):
    """A page that n processes share counts as 1/n in each."""
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(text.split("\nPss:")[1].split()[0]) for text in texts) * 1024 / 1e6


def measure(sides, windows):
    shares, sizes = ({side: [] for side in sides} for _ in range(2))
    for _ in range(windows):
        began, before = time.monotonic(), {side: cpu_seconds(sides[side]) for side in sides}
        time.sleep(WINDOW)
        for side, pids in sides.items():
            shares[side].append((cpu_seconds(pids) - before[side]) / (time.monotonic() - began))
            sizes[side].append(megabytes(pids))
    for side in sides:
        cpu, size = shares[side], sizes[side]
        print(
            f"{side:18}{median(cpu):7.2%} of a core ({min(cpu):.2%} to {max(cpu):.2%}), "
            f"{size[0]:.1f} MB at first, {size[-1]:.1f} at last, {max(size):.1f} at most"
        )


def main(binary, seconds=90):
    os.environ["RANKWARDEN_BINARY"] = str(Path(binary).resolve())
    windows = max(1, int(seconds) // WINDOW)
    with tempfile.TemporaryDirectory() as folder:
        load = Path(folder, "load")
        subprocess.check_call(["cc", "-O2", Path(__file__).parent / "plugin.c", "-o", load, "-ldl"])
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        torchrun += [f"--master-port={free_port()}", "--no-python", "sh", "-c"]
        torchrun += [": > peer-$RANK; exec sleep infinity"]
        peer, run = subprocess.Popen(torchrun, cwd=folder, stderr=subprocess.DEVNULL), None
        try:
            wait_for(Path(folder, f"peer-{RANKS - 1}").exists, "torchrun")
            length = SETTLING + windows * WINDOW + 3
            job = [load, RATE, time.monotonic() + 1, length]
            run = Run(folder, "run", "--nproc-per-node", RANKS, "--", *job)
            time.sleep(1 + SETTLING)
            is_reaper = lambda pid: os.path.samefile(f"/proc/{pid}/exe", binary)
            reapers = list(filter(is_reaper, run.processes()))
            assert len(reapers) == RANKS, run.err
            own = [run.process.pid]
            sides = {"rankwarden": own + reapers, "  of that, reapers": reapers}
            measure(sides | {"torchrun": [peer.pid]}, windows)
            assert run.process.wait(PATIENCE) == 0 and run.incidents == [], run.err
            assert run.out.split() == [str(RATE * length)] * RANKS, run.out
        finally:
            peer.terminate()
            peer.wait()
            if run:
                run.close()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])

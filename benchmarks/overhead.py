#!/usr/bin/env python3
"""What watching costs a job on NCCL, for each level, beside the same job under torchrun.

    benchmarks/overhead.py BINARY [--starts N] [--seconds S] [PART]...

    sockets   DDP and small all-reduces in two processes that talk over the network
    memory    the same without network events, as on NVLink
    kernels   all-reduces between two ranks of one process, which do not take turns on the GPU
    graph     the same in replayed CUDA graphs

All parts but the first need NCCL 2.32. Each side is a job of two ranks on one GPU. A part's sides
are all started, and then take turns. See docs/performance.md.
"""

import argparse
import json
import os
import select
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import peers
from support.paths import JOBS
from support.run import Run

# Each part's processes, and the seconds for which its sides take turns.
PARTS = {"kernels": (1, 3), "graph": (1, 3), "sockets": (2, 12), "memory": (2, 12)}
LEVELS = {"Unwatched": None, "Again": None, "`off`": "off", "`light`": "light", "`full`": "full"}
COMPARED = [*((name, "Unwatched") for name in list(LEVELS)[1:]), ("`full`", "`light`")]
SECONDS_TO_START, SECONDS_FOR_A_TURN, FEWEST_TURNS = 35, 10, 4


class Side:
    def __init__(self, stack, part, level, number):
        self.level, ranks = level, PARTS[part][0]
        self.folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        self.orders, self.results = (
            [stack.enter_context(self.pipe(f"{name}-{rank}")) for rank in range(ranks)]
            for name in ("go", "done")
        )
        job = [JOBS / "timed.py", part]
        env = {"OMP_NUM_THREADS": "1", "RAS_PORT": str(19100 + 10 * number), "NCCL_DEBUG": "WARN"}
        if level:
            env |= {"PYTHON_EXEC": sys.executable, "RANKWARDEN_WATCH_LEVEL": level}
            run = Run(self.folder, "run", "--observe", f"--nproc-per-node={ranks}", *job, env=env)
            stack.callback(run.close)
            self.process = run.process
        else:
            started = peers.launched("torchrun", self.folder, ranks, 0, *job, env=env)
            self.process = stack.enter_context(started)

    def pipe(self, name):
        """Open both ways, so that opening it does not wait for a rank that may never come."""
        os.mkfifo(self.folder / name)
        return open(self.folder / name, "r+b", buffering=0)

    def output(self):
        files = (self.folder / name for name in ("out", "err"))
        return "".join(it.read_text(errors="replace")[:2500] for it in files if it.exists())

    def answer(self, results, deadline):
        while not select.select([results], [], [], 0.2)[0]:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no answer at level {self.level}\n{self.output()}")
        return json.loads(results.read(4096))

    def turn(self, patience):
        """The mean of the ranks' times, for each measure."""
        for orders in self.orders:
            orders.write(b"\n")
        deadline = time.monotonic() + patience
        recorded, times = zip(*(self.answer(it, deadline) for it in self.results), strict=True)
        assert set(recorded) == {self.level in ("light", "full")}, "the wrong side is watched"
        return {name: statistics.mean(it[name] for it in times) for name in times[0]}


def take_turns(part, seconds, turns):
    """Adds each side's times to `turns`, by measure and side."""
    with ExitStack() as stack:
        sides = {name: Side(stack, part, LEVELS[name], n) for n, name in enumerate(LEVELS)}
        for side in sides.values():
            side.turn(SECONDS_TO_START)
        order, rounds, end = list(sides), 0, time.monotonic() + seconds
        while rounds < FEWEST_TURNS or time.monotonic() < end:
            for name in order:
                for measure, microseconds in sides[name].turn(SECONDS_FOR_A_TURN).items():
                    turns[measure][name].append(microseconds)
            order, rounds = order[::-1], rounds + 1


def spread(values, form):
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def show(part, turns):
    """A figure is the median with the quartiles, and a difference is within one round."""
    more = [f"{side} over {base}, %" for side, base in COMPARED]
    heads = [part, "Turns", "Unwatched, µs", "`light`, µs", "`full`, µs", *more]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for measure, times in turns.items():
        cells = [measure, str(len(times["Unwatched"]))]
        cells += [
            f"{statistics.median(times[it]):.1f}" for it in ("Unwatched", "`light`", "`full`")
        ]
        for side, base in COMPARED:
            pairs = zip(times[side], times[base], strict=True)
            cells.append(spread([100 * (own / its - 1) for own, its in pairs], "+.1f"))
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--starts", type=int, default=1, help="how often the sides are started")
    parser.add_argument("--seconds", type=float, help="for the turns after each start")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    have_all_run = True
    for part in args.parts or PARTS:
        turns = defaultdict(lambda: defaultdict(list))
        try:
            for _ in range(args.starts):
                take_turns(part, args.seconds or PARTS[part][1], turns)
            show(part, turns)
        except RuntimeError as error:
            print(f"{part} failed: {error}", flush=True)
            have_all_run = False
    return have_all_run


if __name__ == "__main__":
    sys.exit(not main())

#!/usr/bin/env python3
"""Strikes real jobs under `rankwarden run` with seeded random faults, and checks what comes of it.

    faults.py BINARY --faults 1000 --seed N
    faults.py BINARY --job SEED              replays one job, and keeps its folder

A seed fixes each fault's rank, kind and place in the program, but not the scheduler's choices.
Only faults that struck are counted: one of two often comes too late.
"""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from campaign.checks import (
    NAMELESS,
    RIGHT,
    WRONG,
    Strike,
    final_weights,
    judge,
    leftovers,
)
from campaign.plans import INJECTED, LAUNCHERS, STEPS, Job, plan
from support.libraries import compile_library
from support.paths import JOBS
from support.run import Run
from support.waiting import PATIENCE, wait_for

FLAGS = ["--max-restarts", 99, "--stall-timeout", "2s"]
# The busy timeout ends a hang for which nobody waits. It must outlast PyTorch's import.
BUSY = {False: 10, True: 90}
EXIT_CODES = {"launcher-kill": -signal.SIGKILL, "launcher-term": 143, "mismatch": 1}


class Campaign:
    def __init__(self, root):
        self.root = root
        self.saboteur = compile_library(root / "saboteur.so", "saboteur.c", "-pthread", "-ldl")
        self.lock = threading.Lock()
        self.reference = functools.cache(self.reference)

    def reference(self, ranks, pytorch):
        """The weights of a run with no fault."""
        job = Job(f"reference-{ranks}-{pytorch}", ranks, pytorch, [])
        found = self.launch(job, 1, [])[1]
        weights = final_weights(self.root / job.seed)
        assert not found and len(weights) == 1, f"{job.seed} failed: {found}"
        return weights

    def start(self, job, number, rounds):
        folder = self.root / job.seed
        for name in ("orders", "tmp"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        trainer = [os.environ["RANKWARDEN_BINARY"], "demo-trainer", "--checkpoints", "checkpoints"]
        trainer += ["--steps", STEPS, "--step-time", "1ms", "--quiet"]
        if job.pytorch:
            trainer = [sys.executable, JOBS / "sabotaged.py", STEPS]
        injections = []
        for attempt, faults in enumerate(rounds, 1):
            for it in faults:
                if it.kind in INJECTED:
                    injections.append(it.injection(attempt, job.ranks))
                elif it.kind == "mismatch":
                    trainer.append(f"--fault=mismatch:{it.rank}")
                else:
                    order = folder / f"orders/{number}-{attempt}-{it.rank}"
                    order.write_text(f"{it.kind} {it.point} {it.count} {it.delay}")
        env = {"LAUNCH": str(number), "TMPDIR": str(folder / "tmp")}
        env |= {"RANKWARDEN_FAULT": ";".join(injections), "RANKWARDEN_RENDEZVOUS_TIMEOUT": "15s"}
        flags = ["--nproc-per-node", job.ranks, *FLAGS, "--busy-timeout", f"{BUSY[job.pytorch]}s"]
        command = ["env", f"LD_PRELOAD={self.saboteur}", *trainer]
        (folder / "launcher").unlink(missing_ok=True)
        run = Run(folder, "run", *flags, "--", *command, env=env)
        (folder / "launcher.new").write_text(str(run.process.pid))
        (folder / "launcher.new").rename(folder / "launcher")
        return run

    def launch(self, job, number, rounds):
        """Runs `rankwarden run` once. Returns the faults that struck, and what went wrong."""
        run, found = self.start(job, number, rounds), []
        try:
            run.process.wait(PATIENCE + (len(rounds) + 1) * 3 * BUSY[job.pytorch])
        except subprocess.TimeoutExpired:
            found.append("the job hangs")
        finally:
            run.close()
        lines = [line.split(" ", 4) for line in (run.folder / "ledger").read_text().splitlines()]
        lines = [line[1:] for line in lines if line[0] == str(number)]
        struck = {
            (int(attempt), int(rank)) for attempt, rank, event, _ in lines if event == "struck"
        }
        strikes = [
            Strike(fault, attempt, is_restart=attempt > 1 or number > 1)
            for attempt, faults in enumerate(rounds, 1)
            for fault in faults
            if (attempt, fault.rank) in struck
            or fault.kind == "mismatch"
            or f"injected the fault {fault.injection(attempt, job.ranks)}\n" in run.err
        ]
        code = max(
            (EXIT_CODES[it.fault.kind] for it in strikes if it.fault.kind in EXIT_CODES), default=0
        )
        if run.process.returncode != code:
            found.append(f"launch {number} ended with {run.process.returncode}, and not {code}")
        left = lambda: list(leftovers(run, [tuple(line[2:]) for line in lines], run.folder / "tmp"))
        if run.process.returncode == -signal.SIGKILL:
            # Now it is the reapers that clear up.
            with contextlib.suppress(AssertionError):
                wait_for(lambda: not left())
        else:
            found += judge(job, run.report, strikes)
        shutil.copy(run.folder / "err", run.folder / f"err-{number}")
        return strikes, found + left()

    def play(self, job):
        """Runs a job to its end, in a second launch if its first fault ends the first."""
        with self.lock:
            expected = self.reference(job.ranks, job.pytorch)
        split = job.rounds[0][0].kind in (*LAUNCHERS, "mismatch")
        launches = [job.rounds[:1], job.rounds[1:]] if split else [job.rounds]
        strikes, found = [], []
        for number, rounds in enumerate(launches, 1):
            more_strikes, more_found = self.launch(job, number, rounds)
            strikes, found = strikes + more_strikes, found + more_found
        if final_weights(self.root / job.seed) != expected:
            found.append("the weights are not those of a run with no fault")
        return strikes, found


def print_table(title, strikes, rows_of):
    counts = Counter((row, it.outcome) for it in strikes for row in rows_of(it))
    outcomes = [RIGHT, NAMELESS, WRONG]
    print(f"\n| {title} | Struck | {' | '.join(it.capitalize() for it in outcomes)} |")
    print("|---" * 5 + "|")
    for row in sorted({row for row, _ in counts}):
        cells = [counts[row, outcome] for outcome in outcomes]
        print(f"| {row} | {sum(cells)} | {' | '.join(map(str, cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--side-by-side", type=int, default=12)
    parser.add_argument("--pytorch-share", type=float, default=0.04, help="of the jobs")
    parser.add_argument("--job", help="the seed of one job to replay")
    args = parser.parse_args()
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    sys.stdout.reconfigure(line_buffering=True)
    campaign = Campaign(Path(tempfile.mkdtemp(prefix="faults-")))
    seeds = [args.job] if args.job else map(f"{args.seed}.{{}}".format, itertools.count(1))
    seeds, began, played, strikes, failed = iter(seeds), time.monotonic(), [], [], []
    over = threading.Event()

    def work():
        while len(strikes) < args.faults and not over.is_set() and (seed := next(seeds, None)):
            job = plan(seed, args.pytorch_share)
            struck, found = campaign.play(job)
            strikes.extend(struck)
            played.append((job, struck))
            if found:
                failed.append(seed)
                print(f"job {seed} FAILED in {campaign.root / seed}:", *found, sep="\n  ")
            elif not args.job:
                shutil.rmtree(campaign.root / seed)
            if args.job:
                print(campaign.root / seed, *struck, sep="\n")

    with ThreadPoolExecutor(args.side_by_side) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(args.side_by_side)]:
                worker.result()
        finally:
            over.set()

    print_table("Kind", strikes, lambda it: [it.fault.kind])
    print_table("Moment", strikes, lambda it: [it.moment] + ["two at once"] * it.in_company)
    on_pytorch = sum(len(struck) for job, struck in played if job.pytorch)
    lasted, cpu = time.monotonic() - began, sum(os.times()[:4])
    print(
        f"\n{len(strikes)} faults, {on_pytorch} of them on PyTorch, struck {len(played)} jobs",
        end="",
    )
    print(f" in {lasted / 60:.1f} min, on {cpu / lasted:.2f} cores. Failed: {failed or 'none'}.")
    if failed:
        sys.exit(1)
    if not args.job:
        shutil.rmtree(campaign.root)


if __name__ == "__main__":
    main()

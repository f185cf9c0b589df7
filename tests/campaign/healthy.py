#!/usr/bin/env python3
"""Runs healthy but awkward PyTorch jobs, one after another. None may have an incident.

    healthy.py BINARY --minutes 60 --seed N
    healthy.py BINARY --job SEED              replays one job

A pause that a job comes back from triples its deadline, which would hide a wrong rule. So a job has
few pauses, and each outlasts the deadline that an idle rank would have by then. The control comes
first: it sleeps where the others work, and must be stopped, though its clock has been set back.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from support.libraries import compile_library
from support.paths import JOBS
from support.run import Run
from support.waiting import PATIENCE, wait_for

RANKS = 3
STALL = 5
CORE = max(os.sched_getaffinity(0))
CHEAP = ["checkpoint", "upload", "evaluation"]
MISHAPS = ["none", "paused_agent", "clock_back", "clock_ahead", "throttling"]


@dataclass
class Episode:
    pause: str
    ranks: list
    seconds: float
    # What is done to the job from outside meanwhile.
    mishap: str = "none"
    after_steps: int = 20


def plan(seed):
    dice = random.Random(seed)

    def episode(pauses, seconds, **more):
        pause = dice.choice(pauses)
        ranks = [0 if pause == "evaluation" else dice.randrange(RANKS)]
        ranks = list(range(RANKS)) if pause in ("uneven_steps", "common_sleep") else ranks
        mishaps = {"starvation": ["hog"], "compilation": MISHAPS[:-1]}.get(pause, MISHAPS)
        return Episode(pause, ranks, seconds, dice.choice(mishaps), **more)

    short = dice.uniform(2.5, 3) * STALL
    # A pause during start-up teaches nothing.
    opening = episode(["compilation", "compilation", "hinted_sleep", *CHEAP], short, after_steps=0)
    first = episode(["compilation", "starvation", "common_sleep", "hinted_sleep", *CHEAP], short)
    second = episode(CHEAP, 3 * short + 2 * STALL)
    if first.pause in CHEAP and first.mishap in ("none", "clock_back", "clock_ahead"):
        second = episode(["learnt_sleep"], 2 * short)
    return [opening, first, second, episode(["uneven_steps"], 2 * short)]


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def stopped(pids):
    send(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send(pids, signal.SIGCONT)


def disturb(run, episode, dice):
    """Does the episode's mishap. Returns the seconds by which the job's clock has jumped."""
    if episode.mishap == "paused_agent":
        time.sleep(dice.uniform(0, 0.2) * episode.seconds)
        with stopped([run.process.pid]):
            time.sleep(dice.uniform(0.5, 1) * episode.seconds)
    elif episode.mishap == "throttling":
        end, pids = time.monotonic() + episode.seconds, [run.process.pid, *run.processes()]
        while time.monotonic() < end:
            with stopped(pids):
                time.sleep(dice.uniform(0.2, 0.8))
            time.sleep(0.2)
    elif episode.mishap == "hog":
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
            try:
                os.sched_setaffinity(hog.pid, [CORE])
                os.setpriority(os.PRIO_PROCESS, hog.pid, 15)
                time.sleep(episode.seconds)
            finally:
                hog.kill()
    elif episode.mishap in ("clock_back", "clock_ahead"):
        time.sleep(dice.uniform(0.1, 0.5) * episode.seconds)
        jump = dice.choice([3600, 86400, 30 * 86400]) * (-1 if "back" in episode.mishap else 1)
        with open(run.folder / "offset", "r+b", buffering=0) as file:
            (offset,) = struct.unpack("q", file.read())
            os.pwrite(file.fileno(), struct.pack("q", offset + jump), 0)
        return jump
    return 0


def play(folder, episodes, seed, stall=STALL):
    """Runs one job to its end. Returns the run, and how far the clock jumped in each episode."""
    folder.mkdir()
    clock = compile_library(folder / "jump_clock.so", "jump_clock.c", "-ldl")
    (folder / "offset").write_bytes(bytes(8))
    (folder / "samples").write_bytes(bytes(1 << 20))
    told = {"seed": seed, "stall": stall, "core": CORE, "episodes": list(map(asdict, episodes))}
    (folder / "plan.json").write_text(json.dumps(told))
    env = {"LD_PRELOAD": clock, "CLOCK_OFFSET": str(folder / "offset")}
    flags = ["--nproc-per-node", RANKS, "--stall-timeout", f"{stall}s", "--busy-timeout", "5m"]
    run = Run(folder, "run", *flags, "--", sys.executable, JOBS / "awkward.py", env=env)
    dice, jumps = random.Random(seed), []
    try:
        for number, episode in enumerate(episodes):
            began = folder / f"began-{number}"
            wait_for(lambda f=began: f.exists() or run.process.poll() is not None, began.name)
            if run.process.poll() is None:
                jumps.append(disturb(run, episode, dice))
        run.process.wait(episodes[-1].seconds + PATIENCE)
    finally:
        run.close()
    return run, jumps


def complaints(run, episodes, jumps):
    if found := [f"{it['cause']}: {it['summary']}" for it in run.report["incidents"]]:
        return found
    if (run.process.returncode, run.report["attempts"]) != (0, 1):
        return [f"exit code {run.process.returncode} in attempt {run.report['attempts']}"]
    lengths = [json.loads((run.folder / f"ended-{n}").read_text()) for n in range(len(episodes))]
    for episode, (lasted, _) in zip(episodes, lengths, strict=True):
        if lasted < episode.seconds - 1:
            found.append(f"{episode.pause} lasted only {lasted:.1f} s")
    seen = sum(wall - lasted for lasted, wall in lengths)
    if abs(seen - sum(jumps)) > 60:
        found.append(f"the clock jumped by {sum(jumps)} s, and the job saw {seen:.0f} s")
    return found + [f"process {pid} is left" for pid in run.processes()]


def control(folder):
    jump = Episode("checkpoint", [0], STALL, "clock_back", after_steps=0)
    episodes = [jump, Episode("sleep", [1], 2.5 * STALL)]
    run, jumps = play(folder, episodes, "control")
    found = complaints(run, episodes, jumps)
    print(f"control, an idle rank for {episodes[1].seconds} s: {found or 'NOT STOPPED'}")
    return run.incidents == [("absent", [1], "fail")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--job", help="the seed of one job to replay")
    args = parser.parse_args()
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    root = Path(tempfile.mkdtemp(prefix="healthy-"))
    bites = bool(args.job) or control(root / "control")

    began, jobs, failed, waits = time.monotonic(), 0, 0, 0
    counts, seconds = Counter(), Counter()
    while jobs == 0 or not args.job and time.monotonic() - began < args.minutes * 60:
        jobs += 1
        seed = args.job or f"{args.seed}.{jobs}"
        episodes = plan(seed)
        try:
            run, jumps = play(root / seed, episodes, seed)
            found = complaints(run, episodes, jumps)
            waits += run.err.count("rankwarden: waiting, ")
        except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
            found = [repr(error)]
        story = ", ".join(f"{it.pause}+{it.mishap}".removesuffix("+none") for it in episodes)
        print(f"job {seed} ({story}): {f'FAILED in {root / seed}: {found}' if found else 'ok'}")
        failed += bool(found)
        for episode in [] if found else episodes:
            for kind in {episode.pause, episode.mishap} - {"none", "hog"}:
                counts[kind] += 1
                seconds[kind] += episode.seconds

    print("\n| Survived | Times | Seconds |\n|---|---|---|")
    for kind in sorted(counts):
        print(f"| {kind.replace('_', ' ')} | {counts[kind]} | {seconds[kind]:.0f} |")
    lasted = time.monotonic() - began
    cpu = sum(os.times()[:4])
    print(f"\n{jobs} jobs in {lasted / 60:.1f} min on {cpu / lasted:.2f} cores: {failed} failed.")
    print(f"{waits} waits were named.{'' if bites else ' The control was NOT stopped rightly.'}")
    if failed or not bites:
        sys.exit(1)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()

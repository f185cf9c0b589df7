#!/usr/bin/env python3
"""Strikes protected jobs on Gloo with seeded faults, and compares their results bit for bit.

    tests/campaign/rescue.py BINARY [--faults N] [--seed N] [--side-by-side N]

Every job must end with the weights, buffers and optimizer state of the same job without faults.
Of the single faults in DDP, 95 % must repeat no more than the last step that the faulty rank had
begun. Jobs that evaluate after every third step are counted apart, as they repeat more.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from support.rescue import LOOP_PHASES, Fault, digests, events, launch, read_lines
from support.run import Run

HOWS = ["kill", "kill", "raise", "exit", "sleep", "stop"]
STEPS_BETWEEN_FAULTS = 4
FIRST_PHASES = [*LOOP_PHASES, "evaluation"]
RESTORE_PHASES = ["before-protect", "checking", "reporting", "after-protect"]
JOB_SECONDS = 900


@dataclass
class Job:
    name: str
    ranks: int
    kind: str
    arguments: list
    forks: bool
    faults: list


def plan(seed, rounds):
    """Each round has a fault in the loop, and may have a second in the rescue or the restore."""
    pick = random.Random(seed)
    kind = pick.choices(["ddp", "hsdp", "fsdp"], [8, 1, 1])[0]
    ranks = 4 if kind == "hsdp" else pick.choice([2, 2, 3])
    arguments = [f"--kind={kind}", f"--steps={STEPS_BETWEEN_FAULTS * (rounds + 1)}"]
    arguments += [f"--checkpoint-every={pick.choice([0, 7, 10])}"]
    switches = ["fused", "logs", "finally", *(["amp", "batch-norm"] * (kind == "ddp"))]
    arguments += [f"--{it}" for it in switches if pick.random() < 0.4]
    evaluates = pick.random() < 0.3
    mode = pick.choice(["no-grad", "as-training"])
    arguments += [f"--evaluate={mode if kind == 'ddp' else 'no-grad'}"] * evaluates
    faults, attempts = [], count(1)
    for number in range(1, rounds + 1):
        attempt, (rank, other) = next(attempts), pick.sample(range(ranks), 2)
        step = STEPS_BETWEEN_FAULTS * number + pick.randrange(-1, 2)
        phase = pick.choice(LOOP_PHASES)
        # In these steps the job overflows, and the scaler skips the optimizer.
        if phase == "optimizer" and "--amp" in arguments and step % 5 == 3:
            phase = "stepped"
        if evaluates and step % 3 == 0 and pick.random() < 0.5:
            phase = "evaluation"
        where = phase, step, pick.randrange(2)
        faults.append(Fault(attempt, rank, pick.choice(HOWS), *where))
        second = pick.random()
        if second < 0.1:
            how, phase = pick.choice(["kill", "stop"]), pick.choice(["saving", "noting"])
            faults.append(Fault(attempt, other, how, phase))
        elif second < 0.2:
            faults.append(Fault(next(attempts), other, "kill", pick.choice(RESTORE_PHASES)))
        elif second < 0.23:
            faults.append(Fault(attempt + 1, 0, "corrupt", "before-protect"))
    return Job(f"job-{seed}", ranks, kind, arguments, kind == "hsdp" or pick.random() < 0.4, faults)


def train(job, folder, faults, forks):
    start = lambda *args, **options: Run(folder, *args, **options)
    run = launch(start, job.ranks, *job.arguments, faults=faults, forks=forks)
    try:
        assert run.process.wait(JOB_SECONDS) == 0, run.err[-2000:]
        return run
    finally:
        run.close()


def play(job, root):
    """Returns what has struck, the steps that each single fault has cost, and what went wrong."""
    expected = digests(train(job, root / f"{job.name}-healthy", [], forks=True).folder)
    run = train(job, root / job.name, job.faults, job.forks)
    struck = read_lines(run.folder / "struck")
    began = {it["attempt"]: it["step"] for it in events(run.folder, "resumed")}
    costs = []
    for fault in struck:
        attempt = fault["attempt"]
        is_disturbed = lambda it, attempt=attempt: it["attempt"] in (attempt, attempt + 1)
        seconds = [it for it in struck if it["phase"] not in FIRST_PHASES and is_disturbed(it)]
        if fault["phase"] in FIRST_PHASES and not seconds:
            # Nothing lies between the end of one step and the start of the next one's first batch.
            step = fault["step"] - ((fault["phase"], fault["micro"]) == ("start", 0))
            costs.append((fault, step - began[attempt + 1]))
    problems = [] if digests(run.folder) == expected else ["its result differs"]
    if not struck:
        problems.append("no fault has struck it")
    if len(run.report["incidents"]) > len(struck):
        problems.append("it has had more incidents than faults")
    return struck, costs, problems


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--side-by-side", type=int, default=2)
    args = parser.parse_args()
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    root, seeds = Path(tempfile.mkdtemp(prefix="rescue-campaign-")), count(1000 * args.seed)
    struck, singles, evaluating, failed = Counter(), [], [], []

    def work(_):
        while struck.total() < args.faults:
            job = plan(next(seeds), rounds=10)
            try:
                faults, costs, problems = play(job, root)
            except Exception as error:
                faults, costs, problems = [], [], [repr(error)[:2000]]
            struck.update(it["phase"] for it in faults or [{"phase": "unknown"}])
            evaluates = any(it.startswith("--evaluate") for it in job.arguments)
            (evaluating if evaluates else singles).extend(
                cost for _, cost in costs if job.kind == "ddp"
            )
            failed.extend([job.name] * bool(problems))
            costly = [f"{it['how']} at {it['phase']} cost {n}" for it, n in costs if n > 1]
            print(
                job.name,
                job.kind,
                f"{len(faults)} faults",
                *problems,
                *costly,
                sep="; ",
                flush=True,
            )

    with ThreadPoolExecutor(args.side_by_side) as pool:
        list(pool.map(work, range(args.side_by_side)))
    cheap = sum(cost <= 1 for cost in singles)
    print(f"{struck.total()} faults: {dict(struck)}")
    print(f"{len(failed)} jobs failed.")
    print(f"{cheap} of {len(singles)} single faults in DDP cost one step or none.")
    print(f"With evaluations, by cost: {sorted(Counter(evaluating).items())}")
    if failed or cheap < 0.95 * len(singles):
        sys.exit(f"The jobs' files are in {root}.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()

"""From a seed to a job and its faults: for each attempt, whom they strike, how and when."""

import random
from dataclasses import dataclass, replace

STEPS = 200
DEATHS = ["kill", "segv", "abort", "exit", "orphan", "reaper"]
# These end a launch of `rankwarden run`. The job is then launched again, as its user would.
LAUNCHERS = ["launcher-kill", "launcher-term"]
# comm-lib injects these, and the demo trainer plants a mismatch. The rest are saboteur.c's.
INJECTED = ["nan", "stall"]
# How often each kind and each point is drawn.
KINDS = dict.fromkeys(DEATHS, 2) | {"kill": 6, "stop": 4, "hang": 4, "quit": 2}
POINTS = {"start": 3, "rendezvous": 3, "collective": 5, "step": 4, "checkpoint": 2}
# The highest count at a point, in the demo trainer and in PyTorch.
COUNTS = {
    False: {"rendezvous": 4, "collective": 150, "step": 60},
    True: {"rendezvous": 2, "collective": 60, "step": 60},
}


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    point: str
    count: int = 1
    # Microseconds. A fault with a delay comes from another thread, wherever the rank is by then.
    delay: int = 0

    def injection(self, attempt, ranks):
        """As comm-lib reads it, and as it logs it."""
        link = f"peer={(self.rank + 1) % ranks},step=0," if self.kind == "stall" else ""
        return f"{self.kind}:rank={self.rank},op={self.count},{link}attempt={attempt}"


@dataclass
class Job:
    seed: str
    ranks: int
    pytorch: bool
    # The faults of each attempt, over all launches. No two of an attempt have the same rank.
    rounds: list


def draw(dice, job, rank, point):
    kinds = dict(KINDS)
    if point == "exit":
        del kinds["quit"]
    elif job.pytorch and point != "start":
        kinds["raise"] = 4
    elif point == "collective":
        kinds |= dict.fromkeys(INJECTED, 4)
    (kind,) = dice.choices(list(kinds), list(kinds.values()))
    count = dice.randint(1, COUNTS[job.pytorch].get(point, 1))
    if kind in INJECTED:
        return Fault(kind, rank, point, dice.randint(3, 60))
    is_sudden = kind in ("kill", "stop", "segv", "reaper") and point != "exit"
    delay = dice.randint(1, 3000) if is_sudden and dice.random() < 0.6 else 0
    return Fault(kind, rank, point, count, delay)


def draw_round(dice, job, point):
    first, second = dice.sample(range(job.ranks), 2)
    fault, luck = draw(dice, job, first, point), dice.random()
    # Some rank must be left to wait: a job that sleeps or is stopped as a whole is left alone.
    if luck < 0.3 and job.ranks > 2:
        other = draw(dice, job, second, point)
        is_alike = (other.kind in INJECTED) == (fault.kind in INJECTED)
        return [fault, replace(other, count=fault.count) if is_alike else other]
    if luck < 0.5:
        kind = dice.choice(["kill", "segv", "quit", "hang", "stop", "orphan", "reaper"])
        return [fault, Fault(kind, second, "term")]
    return [fault]


def plan(seed, pytorch_share):
    dice = random.Random(seed)
    pytorch = dice.random() < pytorch_share
    job = Job(seed, 3 if pytorch else dice.randint(2, 5), pytorch, [])
    weights = list(POINTS.values())
    luck, rank = dice.random(), dice.randrange(job.ranks)
    if luck < 0.3:
        (point,) = dice.choices(list(POINTS), weights)
        job.rounds.append([Fault(dice.choice(LAUNCHERS), rank, point)])
    elif luck < 0.45 and not pytorch:
        job.rounds.append([Fault("mismatch", rank, "collective")])
    for point in dice.choices(list(POINTS), weights, k=2 if pytorch else dice.randint(3, 8)):
        job.rounds.append(draw_round(dice, job, point))
    job.rounds.append(draw_round(dice, job, "exit"))
    return job

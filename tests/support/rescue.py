"""Runs the protected jobs with faults, and reads what their ranks have noted."""

import json
from dataclasses import asdict, dataclass

from support.paths import JOBS

STALL = ["--stall-timeout=2s"]
LOOP_PHASES = ["start", "forward", "loss", "backward", "reduced", "optimizer", "stepped", "end"]


@dataclass(frozen=True)
class Fault:
    """`step` counts from 1, and `micro` is the batch within it. Some phases have neither."""

    attempt: int
    rank: int
    how: str
    phase: str
    step: int = 0
    micro: int = 1


def in_turn(*faults):
    """One fault for each attempt, each given as (rank, how, phase, step)."""
    return [Fault(attempt, *fault) for attempt, fault in enumerate(faults, 1)]


def planted(faults):
    """The value of the jobs' variable FAULTS."""
    return json.dumps(list(map(asdict, faults)))


def launch(start, ranks, *args, faults=(), job="protected.py", limits=STALL, forks=False, **env):
    """With `forks`, the script starts its own ranks, which saves their imports."""
    env["FAULTS"] = planted(faults)
    program = [JOBS / "forks.py", ranks] if forks else [f"--nproc-per-node={ranks}"]
    return start("run", "--max-restarts=99", *limits, *program, JOBS / job, *args, env=env)


def read_lines(file):
    whole = file.read_text().rpartition("\n")[0] if file.exists() else ""
    return list(map(json.loads, whole.splitlines()))


def events(folder, kind):
    return [it for it in read_lines(folder / "events") if it["event"] == kind]


def resumed(folder):
    """The step with which each attempt began. All its ranks must agree."""
    steps = {(it["attempt"], it["step"]) for it in events(folder, "resumed")}
    assert len(steps) == len(dict(steps)), steps
    return [step for _, step in sorted(steps)]


def digests(folder):
    """By rank, of the last attempt."""
    found = {it["rank"]: it["digest"] for it in events(folder, "ended")}
    assert found, "no rank has ended"
    return found

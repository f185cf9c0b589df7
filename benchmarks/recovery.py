#!/usr/bin/env python3
"""How soon a fault is named and a job runs again. See docs/performance.md.

    benchmarks/recovery.py BINARY [--backend nccl] [--turns N] [PART]...

The parts are names, stalls, processes, collective and hugging_face; by default all but the last,
which needs transformers, accelerate and nvidia-resiliency-ext. The sides take turns, and each
figure is the median of its turns, with their range. Run it with a Python that has PyTorch.
"""

import argparse
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import peers
from support.paths import JOBS
from support.run import Run
from support.system import stat_fields
from support.waiting import PATIENCE, wait_for

RANKS, TRAINER_RANKS = 4, 3
JOB = JOBS / "recovers.py"
figures = defaultdict(list)


@contextmanager
def rankwarden(*args, ranks=RANKS, env=()):
    with tempfile.TemporaryDirectory() as folder:
        env = {"PYTHON_EXEC": sys.executable, **dict(env)}
        run = Run(folder, "run", "--nproc-per-node", ranks, *args, env=env)
        try:
            yield run
        except BaseException:
            print(run.err[-4000:], file=sys.stderr)
            raise
        finally:
            run.close()


def trainer(*args):
    return [os.environ["RANKWARDEN_BINARY"], "demo-trainer", "--checkpoints", "saved", *args]


def named_at(run, cause):
    run.process.wait(PATIENCE)
    (incident,) = run.report["incidents"]
    assert (incident["cause"], incident["culprit_ranks"]) == (cause, [1]), incident
    return incident["detected_at"]


def name_in_demo(fault):
    """The fault comes in the step after a checkpoint, whose time stands for it."""
    step = 50 * random.randint(10, 60) + 1
    job = trainer("--steps", -(-step * 5 // 3), f"--fault={fault}:1")
    with rankwarden("--stall-timeout", "7s", "--", *job) as run:
        return named_at(run, fault) - (run.folder / "saved/rank-1.json").stat().st_mtime


def first_steps(folder, process, restarts, ranks=RANKS):
    files = [folder / f"first-step-{restarts}-{rank}" for rank in range(ranks)]
    wait_for(lambda: all(map(Path.exists, files)) or process.poll() is not None, "a first step")
    return [json.loads(file.read_text()) for file in files]


def plant(folder, fault):
    time.sleep(random.random())
    (folder / "end-1").write_text("")
    (folder / "next").write_text(fault)
    (folder / "next").rename(folder / "end-0")


def name_in_pytorch(backend, fault, cause):
    with rankwarden("--stall-timeout", "7s", JOB, backend, ranks=2) as run:
        first_steps(run.folder, run.process, 0, ranks=2)
        plant(run.folder, fault)
        return named_at(run, cause) - float((run.folder / "fault").read_text())


def names(backend):
    for fault in ["crashed", "mismatch", "nan"] * 3:
        figures[f"{fault}, demo trainer: named"].append(name_in_demo(fault))


def stalls(backend):
    """These jobs mostly wait, so they run side by side."""
    with ThreadPoolExecutor(4) as pool:
        jobs = {}
        for fault, cause in [("sleeps", "absent"), ("stopped", "frozen")]:
            jobs[f"{cause}, demo trainer: named"] = pool.submit(name_in_demo, cause)
            jobs[f"{cause}, {backend}: named"] = pool.submit(name_in_pytorch, backend, fault, cause)
    for name, job in jobs.items():
        figures[name].append(job.result())


def processes(backend):
    for _ in range(3):
        figures["killed, demo trainer: next processes"].append(restart_demo())


def restart_demo():
    note = 'echo $$ $EPOCHREALTIME > start-$TORCHELASTIC_RESTART_COUNT-$RANK; exec "$@"'
    job = ["env", "LC_ALL=C", "bash", "-c", note, "-", *trainer("--steps", 10**9)]
    with rankwarden("--max-restarts", 1, "--", *job, "--step-time", "1ms") as run:

        def started(restarts):
            files = run.folder.glob(f"start-{restarts}-*")
            notes = [words for file in sorted(files) if (words := file.read_text().split())]
            return len(notes) == RANKS and notes

        wait_for(lambda: "step 300" in run.out, "training")
        time.sleep(random.random() / 5)
        pid, killed_at = int(started(0)[1][0]), time.time()
        os.kill(pid, signal.SIGKILL)
        took = max(float(at) for _, at in wait_for(lambda: started(1))) - killed_at
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
        return took


def recover(side, backend, folder, process):
    plant(folder, "killed")
    ranks = first_steps(folder, process, 1)
    killed_at = float((folder / "fault").read_text())
    for what in ["collective", "step"]:
        took = max(rank[what] for rank in ranks) - killed_at
        figures[f"killed, {backend}, {side}: first {what}"].append(took)
    process.wait(PATIENCE)


def warm_standbys(run):
    """Waits until they have done nothing for a while, and returns their ids."""
    wait_for(lambda: "standby is ready" in run.err or "without standby" in run.err, "standby")
    assert "without standby" not in run.err
    everyone = run.processes().items()
    pids = [pid for pid, env in everyone if env.get("TORCHELASTIC_RESTART_COUNT") == "1"]
    # The store's process is a fork of a standby, and shares its pages.
    pids = [pid for pid in pids if "-stor" not in Path(f"/proc/{pid}/comm").read_text()]
    ticks = lambda: [stat_fields(pid)[11:13] for pid in pids]
    before = None
    while before != (before := ticks()):
        time.sleep(1.5)
    return pids


def megabytes(pid):
    """What it does not share with others. Not every kernel tells that apart."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status.get("RssAnon", status["VmRSS"]).split()[0]) * 1024 / 1e6


def collective(backend):
    with (
        tempfile.TemporaryDirectory() as folder,
        peers.launched("torchrun", folder, RANKS, 1, JOB, backend) as peer,
    ):
        first_steps(Path(folder), peer, 0)
        recover("torchrun", backend, Path(folder), peer)
    for flags in [[], ["--standby"]]:
        with rankwarden("--max-restarts", 1, *flags, JOB, backend) as run:
            first_steps(run.folder, run.process, 0)
            if flags:
                size = sum(map(megabytes, warm_standbys(run))) / RANKS
                figures[f"memory of a standby, {backend}: MB"].append(size)
            recover(" ".join(["run", *flags]), backend, run.folder, run.process)
            assert run.incidents == [("crashed", [1], "restart")]
            assert ("starts from standby" in run.err) == bool(flags)


def hugging_face(backend):
    """All sides start together and wait at a gate. Then each in turn loses a rank."""
    peers.require("transformers", "accelerate", "nvidia_resiliency_ext")
    job = [JOBS / "hf_trainer.py", backend, "killed", 1]
    standby = ["--standby-modules", "transformers,accelerate"]
    # ft_launcher comes last: before a restart, it waits until the GPU's memory is free.
    ours = {"run --standby": standby, "run": []}
    stacks = {side: ExitStack() for side in [*ours, "torchrun", "ft_launcher"]}
    with ExitStack() as everything:
        sides, runs = {}, {}
        for number, (side, stack) in enumerate(stacks.items()):
            everything.enter_context(stack)
            env = {"GATE": "gate", "RAS_PORT": str(19000 + 10 * number)}
            env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
            if side in ours:
                flags = ["--max-restarts", 1, *ours[side]]
                started = rankwarden(*flags, *job, ranks=TRAINER_RANKS, env=env)
                runs[side] = stack.enter_context(started)
                sides[side] = runs[side].folder, runs[side].process
            else:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                started = peers.launched(side, folder, TRAINER_RANKS, 1, *job, env=env)
                sides[side] = folder, stack.enter_context(started)
        for side, (folder, process) in sides.items():
            wait_at_gate(side, folder, process)
        warm_standbys(runs["run --standby"])
        for side, (folder, process) in sides.items():
            with stacks[side]:
                (folder / "gate").touch()
                ranks = first_steps(folder, process, 1, TRAINER_RANKS)
                took = max(rank["step"] for rank in ranks) - float((folder / "fault").read_text())
                figures[f"killed, Trainer on {backend}, {side}: first step"].append(took)
                print(f"{side}: {took:.2f} s", file=sys.stderr, flush=True)
                if side in ours:
                    assert runs[side].finish().incidents == [("crashed", [1], "restart")]
                    assert ("starts from standby" in runs[side].err) == bool(ours[side])


def wait_at_gate(side, folder, process):
    have_come = lambda: len(list(folder.glob("at-gate-*"))) == TRAINER_RANKS
    wait_for(lambda: have_come() or process.poll() is not None, f"the ranks of {side}")
    assert have_come(), f"{side} has ended"


def speed_up(name):
    """How many times as fast as the best of the other launchers a figure of ours is."""
    if ", run" not in name:
        return ""
    theirs = [re.sub(", run.*:", f", {launcher}:", name) for launcher in peers.MODULES]
    best = min(median(figures[it]) for it in theirs if it in figures)
    return f"  {best / median(figures[name]):.1f}x"


def main():
    usual = {part.__name__: part for part in [names, stalls, processes, collective]}
    parts = usual | {"hugging_face": hugging_face}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    for part in args.parts or usual:
        figures.clear()
        for _ in range(args.turns):
            parts[part](args.backend)
        for name, values in figures.items():
            spread = f"({min(values):.2f} to {max(values):.2f}, {len(values)} runs)"
            unit = "" if name.endswith("MB") else " s"
            print(f"{name:52}{median(values):7.2f}{unit} {spread}{speed_up(name)}", flush=True)


if __name__ == "__main__":
    main()

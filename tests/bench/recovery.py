#!/usr/bin/env python3
"""How soon a fault is named and a job runs again. See docs/performance.md.

    tests/bench/recovery.py BINARY [--backend nccl] [--turns N] [PART]...

The parts are names, stalls, processes and collective; by default all. The sides take turns, and
each figure is the median of its turns, with their range. Run it with a Python that has PyTorch.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from harness import JOBS, PATIENCE, Run, free_port, stat_fields, wait_for

RANKS = 4
JOB = JOBS / "recovers.py"
figures = defaultdict(list)


@contextmanager
def rankwarden(*args, ranks=RANKS):
    with tempfile.TemporaryDirectory() as folder:
        env = {"PYTHON_EXEC": sys.executable}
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
    pids = [pid for pid in pids if "store" not in Path(f"/proc/{pid}/comm").read_text()]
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
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/out", "w+") as out:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        command += ["--max-restarts=1", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
        command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=is_host=1"]
        env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        peer = subprocess.Popen(
            [*command, JOB, backend], cwd=folder, env=env, stdout=out, stderr=out
        )
        try:
            first_steps(Path(folder), peer, 0)
            recover("torchrun", backend, Path(folder), peer)
        except BaseException:
            print(Path(out.name).read_text()[-4000:], file=sys.stderr)
            raise
        finally:
            peer.terminate()
            peer.wait()
    for flags in [[], ["--standby"]]:
        with rankwarden("--max-restarts", 1, *flags, JOB, backend) as run:
            first_steps(run.folder, run.process, 0)
            if flags:
                size = sum(map(megabytes, warm_standbys(run))) / RANKS
                figures[f"memory of a standby, {backend}: MB"].append(size)
            recover(" ".join(["run", *flags]), backend, run.folder, run.process)
            assert run.incidents == [("crashed", [1], "restart")]
            assert ("starts from standby" in run.err) == bool(flags)


def main():
    parts = {part.__name__: part for part in [names, stalls, processes, collective]}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    for part in args.parts or parts:
        figures.clear()
        for _ in range(args.turns):
            parts[part](args.backend)
        for name, values in figures.items():
            spread = f"({min(values):.2f} to {max(values):.2f}, {len(values)} runs)"
            peer = figures.get(name.replace(" --standby", "").replace(", run:", ", torchrun:"))
            ratio = f"  {median(peer) / median(values):.1f}x" if ", run" in name else ""
            unit = "" if name.endswith("MB") else " s"
            print(f"{name:48}{median(values):7.2f}{unit} {spread}{ratio}", flush=True)


if __name__ == "__main__":
    main()

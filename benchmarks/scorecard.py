#!/usr/bin/env python3
"""Who names the culprit: rankwarden, PyTorch's watchdog with torchfrtrace, NCCL RAS or ft_launcher.

The first three look at one and the same run of jobs/ddp.py, four ranks on one GPU under torchrun,
which rankwarden only observes. NVIDIA's ft_launcher has a run of its own, in which each step sends
it a heartbeat. See docs/performance.md.
"""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import peers
from support.libraries import compile_library
from support.paths import JOBS
from support.run import Run
from support.waiting import PATIENCE, wait_for

# PyTorch's, in place of its 600 s. The dumps are due some seconds after it.
TIMEOUT, DUMPING = 25, 12
# rankwarden's stall timeout, and ft_launcher's heartbeat timeout.
STALL = 8
PREFIX = "trace_"
TIMED_OUT = "collective operation timeout|Operation timed out after"
# The rank in which each is planted, its cause, and the ranks that a right answer names.
FAULTS = {
    "killed": (1, "crashed", {1}),
    "raises": (3, "crashed", {3}),
    "asserts": (2, "cuda-error", {2}),
    "nan": (1, "nan", {1}),
    "exhausts": (3, "out-of-memory", {3}),
    "mismatch": (0, "mismatch", {0}),
    "other-root": (3, "mismatch", {3}),
    "sleeps": (2, "absent", {2}),
    "cascade": (3, "absent", {3}),
    "stopped": (1, "frozen", {1}),
    "sticks": (1, "gpu-stuck", {1}),
    "sticks-in-item": (1, "gpu-stuck", {1}),
    "cannot-send": (1, "link", {0, 1}),
    "swaps": (1, "deadlock", {0, 1, 2, 3}),
    "never-starts": (2, "rendezvous", {2}),
    "straggles": (2, "straggler", {2}),
    "none": (0, "none", set()),
}


def ask_ras(port):
    try:
        with socket.create_connection(("localhost", port), timeout=12) as server:
            lines = server.makefile("rw")
            for command in ["CLIENT PROTOCOL 2", "SET FORMAT json", "STATUS"]:
                print(command, file=lines, flush=True)
                answer = lines.readline()
            # NCCL 2.28 leaves a comma out of a missing rank's entry.
            return json.loads(re.sub(r'(\d)(\s+"status")', r"\1,\2", answer + lines.read()))
    except (OSError, ValueError):
        return None


def named_by_ras(reply):
    """The processes that it lists as missing, as failed, or as behind in a communicator."""
    named = set()
    for comm in reply.get("communicators", []):
        counts = [(it["pid"], it["collective_counts"]) for it in comm["ranks"]]
        named |= {it["pid"] for it in comm.get("missing_ranks", [])}
        named |= {it["pid"] for it in comm["ranks"] if it["status"]["async_error"]}
        named |= {
            pid for pid, own in counts for _, its in counts if any(own[op] < its[op] for op in own)
        }
    return named


def follow_ras(port, ranks, answer, is_over):
    """Asks once a second. An answer that comes twice in a row counts, from its first time."""
    last = (set(), 0)
    while not is_over.wait(1):
        named = {ranks.get(pid, -1) for pid in named_by_ras(ask_ras(port) or {})}
        if named and named == last[0]:
            return answer.extend(last)
        last = (named, time.time())


def named_by_pytorch(run, died_at):
    """The ranks, and when they were known. If no watchdog fires, torchrun's root cause counts."""
    dumps = list(run.folder.glob(f"{PREFIX}*"))
    if not re.search(TIMED_OUT, run.err) or not dumps:
        root = re.search(r"Root Cause.*?rank +: (\d+)", run.err, re.DOTALL)
        return ({int(root[1])}, died_at) if root else (set(), None)
    tool, began = shutil.which("torchfrtrace"), time.time()
    command = [tool, "--prefix", PREFIX, "--allow-incomplete-ranks", run.folder]
    said = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lists = r"missing ranks: \{(.*?)\}|Culprit rank (\d+)|missed FR dumps from ranks \(\{(.*?)\}"
    ranks = {
        int(n)
        for found in re.findall(lists, said.stdout)
        for n in re.findall(r"\d+", "".join(found))
    }
    return ranks, max(dump.stat().st_mtime for dump in dumps) + time.time() - began


def score(named, at, truth, began):
    if not named:
        return "Silent" if truth else "Right: no name"
    ranks = ", ".join(map(str, sorted(named)))
    word = "Right" if named == truth else "Partly" if named & truth else "Wrong"
    return f"{word}{'' if named == truth else f' ({ranks})'}, {at - began:.2f} s"


def job_of(fault, port, preload):
    """The script with its arguments, and its variables."""
    env = {
        "COLLECTIVE_TIMEOUT": str(TIMEOUT),
        "RAS_PORT": str(port),
        "TORCH_NCCL_NAN_CHECK": str(int(fault == "nan")),
        **{"straggles": {"STEPS": "40"}, "none": {}}.get(fault, {"SHORT": "1"}),
    }
    if fault == "cannot-send":
        # The library finds NCCL's thread by its name.
        env["NCCL_SET_THREAD_NAME"] = "1"
        env["LD_PRELOAD"] = f"{preload} {os.environ.get('LD_PRELOAD', '')}"
    return [JOBS / "ddp.py", "nccl", fault, FAULTS[fault][0]], env


def named_by_ft_launcher(output):
    """The ranks whose heartbeats it misses, or else the one that failed. It logs local ranks."""
    silent = re.findall(r"\[workload:\S+\((\d+)\) .* Did not get \w+ heartbeat", output)
    failed = re.findall(r"failed \(exitcode: -?\d+\) local_rank: (\d+)", output)
    return set(map(int, silent or failed))


def play_ft_launcher(fault, folder, preload):
    """Returns its cell."""
    job, env = job_of(fault, 28105 + 10 * list(FAULTS).index(fault), preload)
    flags = [f"--ft-rank-heartbeat-timeout={STALL}", "--ft-workload-check-interval=0.5"]
    flags += [f"--ft-initial-rank-heartbeat-timeout={TIMEOUT + STALL}"]
    # Other rows use the GPU's memory too.
    flags += ["--ft-gpu-memory-reclaim-timeout=0"]
    folder.mkdir()
    stamp, truth, began = folder / "fault", FAULTS[fault][2], time.time()
    names = lambda: named_by_ft_launcher((folder / "out").read_text(errors="replace"))
    try:
        with peers.launched("ft_launcher", folder, 4, 0, *flags, *job, env=env) as process:
            while process.poll() is None and not names():
                if stamp.exists() and time.time() > stamp.stat().st_mtime + TIMEOUT + DUMPING:
                    break
                assert time.time() < began + PATIENCE, "ft_launcher has not come to an end"
                time.sleep(0.02)
            at = time.time()
            # The other ranks' monitors get their turn.
            time.sleep(1)
            assert stamp.exists() if truth else process.poll() is not None, "it ended too early"
            assert names() or not process.poll(), "ft_launcher has failed by itself"
            return score(names(), at, truth, float(stamp.read_text()) if truth else began)
    finally:
        keep_log(f"{fault}-ft_launcher", folder / "out")


def keep_log(name, file):
    if "LOGS" in os.environ:
        shutil.copy(file, Path(os.environ["LOGS"], f"{name}.log"))


def play(fault, folder, preload):
    """Returns the cells of rankwarden, PyTorch and RAS."""
    (culprit, cause, truth), port = FAULTS[fault], 28100 + 10 * list(FAULTS).index(fault)
    script, env = job_of(fault, port, preload)
    env |= {"TORCH_NCCL_DUMP_ON_TIMEOUT": "1", "TORCH_FR_DUMP_TEMP_FILE": str(folder / PREFIX)}
    flags = ["--observe", "--nproc-per-node=4", f"--stall-timeout={STALL}s", "--busy-timeout=15s"]
    job = [sys.executable, "-m", "torch.distributed.run", *script]
    run = Run(folder, "run", *flags, "--", *job, env=env)
    stamp, has_ended = folder / "fault", lambda: run.process.poll() is not None
    try:
        has_begun = lambda: (folder / "checkpoint").exists() if fault == "none" else stamp.exists()
        wait_for(lambda: has_ended() or has_begun(), "the fault")
        ranks = {pid: int(env["RANK"]) for pid, env in run.processes().items() if "RANK" in env}
        ras, is_over, seen = [], threading.Event(), {}
        asking = (port + (2 if culprit != 2 else 3), ranks, ras, is_over)
        threading.Thread(target=follow_ras, args=asking, daemon=True).start()
        deadline = time.time() + TIMEOUT + DUMPING
        while time.time() < deadline and not has_ended():
            time.sleep(0.05)
            for word in ["straggler", "Root Cause"]:
                if word in run.err:
                    seen.setdefault(word, time.time())
        is_over.set()
        theirs = named_by_pytorch(run, seen.get("Root Cause", time.time()))
        while not has_ended():
            run.process.send_signal(signal.SIGINT)
            time.sleep(1)
        began = float(stamp.read_text()) if truth else 0
        found = [it for it in run.report["incidents"] if it["cause"] != "preempted"]
        nothing = {"cause": "none", "culprit_ranks": []}
        ours, *_ = found or run.report.get("stragglers") or [nothing]
        at = ours.get("detected_at", seen.get("straggler"))
        cells = [
            score(*answer, truth, began)
            for answer in [(set(ours["culprit_ranks"]), at), theirs, ras or (set(), None)]
        ]
        cells[0] += "" if ours["cause"] == cause else f", as `{ours['cause']}`"
        return " | ".join(cells)
    finally:
        run.close()
        keep_log(fault, folder / "err")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Faults: {', '.join(FAULTS)}.")
    parser.add_argument("binary", type=Path)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="by default all")
    parser.add_argument("--side-by-side", type=int, default=3, metavar="N", help="runs at once")
    args = parser.parse_intermixed_args()
    if unknown := set(args.faults) - FAULTS.keys():
        parser.error(f"there is no fault {min(unknown)}")
    peers.require("nvidia_resiliency_ext")
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    print(
        "| Fault | Cause | rankwarden | PyTorch | NCCL RAS | ft_launcher |",
        "|---" * 6,
        sep="\n",
        end="|\n",
    )
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(args.side_by_side) as pool:
        preload = compile_library(f"{root}/stall.so", "stall_link.c")
        rows = {
            fault: [
                pool.submit(it, fault, Path(root, f"{fault}-{it.__name__}"), preload)
                for it in (play, play_ft_launcher)
            ]
            for fault in args.faults or FAULTS
        }
        for fault, plays in rows.items():
            cells = [
                f"Failed: {it.exception()!r}" if it.exception() else it.result() for it in plays
            ]
            print(f"| {fault} | `{FAULTS[fault][1]}` | {' | '.join(cells)} |", flush=True)
    return not any(it.exception() for plays in rows.values() for it in plays)


if __name__ == "__main__":
    sys.exit(not main())

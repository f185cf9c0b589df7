#!/usr/bin/env python3
"""`rankwarden analyze` beside PyTorch's torchfrtrace, in one run. See docs/performance.md.

    benchmarks/analyze.py BINARY [peer] [scale] [logs] [growth]

dumps.py writes the dumps. torchfrtrace is taken from beside this Python, or else from PATH. Our
times are the median of TURNS runs (3), and memory is the peak resident size.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TURNS = int(os.environ.get("TURNS", 3))
ENTRIES, CULPRIT, PREFIX = 2000, 77, "nccl_trace_rank_"
LOG_BYTES = 1 << 30
PARTS = ("peer", "scale", "logs", "growth")


def measure(command, cores=None):
    """Seconds, peak megabytes and output of one run."""
    pin = (lambda: os.sched_setaffinity(0, cores)) if cores else None
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, preexec_fn=pin)
        _, status, usage = os.wait4(process.pid, 0)
        took = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{command[0]} failed:\n{errors.read()[-2000:].decode(errors='replace')}")
        return took, usage.ru_maxrss * 1024 / 1e6, output.read()


def analyze(binary, path, cores=None):
    runs = [measure([binary, "analyze", "--json", path], cores) for _ in range(TURNS)]
    return median(run[0] for run in runs), max(run[1] for run in runs), json.loads(runs[0][2])


def dumps(binary, folder, ranks):
    generator = Path(__file__).with_name("dumps.py")
    subprocess.run(
        [sys.executable, generator, folder, *map(str, [ranks, ENTRIES, CULPRIT])], check=True
    )
    took, memory, verdict = analyze(binary, folder)
    if (verdict["cause"], verdict["culprit_ranks"]) != ("absent", [CULPRIT]):
        sys.exit(f"wrong verdict on {ranks} ranks: {verdict['summary']}")
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    print(f"analyze, {ranks} ranks ({size:.0f} MB): {took:.2f} s, {memory:.0f} MB", flush=True)
    return took, memory


def peer(folder, took, memory):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    tool = shutil.which("torchfrtrace", path=path) or sys.exit("torchfrtrace is not installed")
    its_time, its_memory, _ = measure([tool, "--prefix", PREFIX, folder])
    print(
        f"torchfrtrace, 256 ranks: {its_time:.1f} s, {its_memory:.0f} MB; "
        f"{its_time / took:.0f}x the time and {its_memory / memory:.0f}x the memory"
    )


def logs(binary, file):
    """A merged log of 64 ranks that ends in one rank's error, read on one core."""
    lines = [
        f"[rank{n % 64}]: 2026-01-05 10:{n // 60 % 60:02}:{n % 60:02},{n % 997:03} INFO "
        f"step {n} | loss {9 / (1 + n):.4f} | lr 3.0e-04 | grad norm 0.{n % 89} | 41{n % 7} ms\n"
        if n % 50
        else f"gpu-{n % 8}:71:93 [{n % 8}] NCCL INFO Channel 00/0 : 1[1] -> 2[2] via P2P/CUMEM\n"
        for n in range(10_000)
    ]
    block = "".join(lines).encode()
    with file.open("wb") as log:
        log.writelines(block for _ in range(LOG_BYTES // len(block)))
        log.write(b"[rank5]: Traceback (most recent call last):\n")
        log.write(b'[rank5]:   File "train.py", line 7, in <module>\n')
        log.write(b"[rank5]: torch.OutOfMemoryError: CUDA out of memory.\n")
    took, memory, verdict = analyze(binary, file, {min(os.sched_getaffinity(0))})
    if verdict["culprit_ranks"] != [5]:
        sys.exit(f"wrong verdict on the log: {verdict['summary']}")
    print(
        f"analyze, a log on one core: {file.stat().st_size / took / 1e6:.0f} MB/s, {memory:.0f} MB"
    )


def many_logs(folder, count):
    """A log without dates for each rank, in which all but rank 5 lose their peer."""
    folder.mkdir()
    steps = "".join(f"step {n} loss {9 / n:.4f}\n" for n in range(1, 50))
    for rank in range(count):
        error = "KeyError: 'lr'" if rank == 5 else "RuntimeError: gloo: Connection closed by peer"
        lines = ["Traceback (most recent call last):", '  File "t.py", line 7, in <module>', error]
        text = steps + "".join(f"[rank{rank}]: {line}\n" for line in lines)
        (folder / f"rank{rank}.log").write_text(text)


def many_pods(folder, count):
    """One log, and a list of pods of which that of rank 5 ran out of memory."""
    folder.mkdir()
    (folder / "job.log").write_text(f"world_size={count}\nstep 1\n")

    def pod(rank):
        ended = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}
        state = ended if rank == 5 else {"running": {}}
        variables = [{"name": f"NAME_{n}", "value": "x" * 20} for n in range(80)]
        return {
            "kind": "Pod",
            "metadata": {"name": f"job-worker-{rank}"},
            "spec": {"nodeName": f"node-{rank}", "containers": [{"env": variables}]},
            "status": {"phase": "Running", "containerStatuses": [{"state": state}]},
        }

    # One by one, because a child's peak memory includes that of this process.
    with (folder / "pods.json").open("w") as file:
        file.write('{"apiVersion": "v1", "items": [')
        file.writelines(("," if rank else "") + json.dumps(pod(rank)) for rank in range(count))
        file.write("]}")


def growth(binary, scratch):
    """The cost of ten times the usual input."""
    for name, write in {"logs": many_logs, "pods": many_pods}.items():
        for count in (1_000, 10_000):
            folder = scratch / f"{name}-{count}"
            write(folder, count)
            took, memory, verdict = analyze(binary, folder)
            if verdict["culprit_ranks"] != [5]:
                sys.exit(f"wrong verdict on {count} {name}: {verdict['summary']}")
            print(f"analyze, {count} {name}: {took:.2f} s, {memory:.0f} MB", flush=True)


def main(binary, *parts):
    parts = parts or PARTS
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        if {"peer", "scale"} & set(parts):
            took, memory = dumps(binary, scratch / "small", 256)
        if "peer" in parts:
            peer(scratch / "small", took, memory)
        if "scale" in parts:
            longer, _ = dumps(binary, scratch / "large", 4096)
            print(f"4096 ranks take {longer / took:.1f}x as long as 256")
            shutil.rmtree(scratch / "large")
        if "logs" in parts:
            logs(binary, scratch / "train.log")
        if "growth" in parts:
            growth(binary, scratch)


if __name__ == "__main__":
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(PARTS):
        sys.exit(__doc__)
    main(*sys.argv[1:])

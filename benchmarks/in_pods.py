"""Naming and restarting on the test cluster, with the demo's trainer. See docs/performance.md.

    RANKWARDEN_BINARY=PATH tests/run bench

TURNS in the environment sets how often each fault is planted. Pods share the machine's clock.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from datetime import datetime
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/cluster"))
from jobs import FOREVER, REAL, Job, causes, demo, rank_process
from operators import install
from support.system import stat_fields
from support.waiting import wait_for

TURNS = int(os.environ.get("TURNS", 3))
PODS, RANKS_PER_POD, CULPRIT = 3, 2, 3
SHAPE = {"replicas": PODS, "ranksPerPod": RANKS_PER_POD}
# The trainer plants its fault at three fifths of its steps. That is one pause after step 150, whose
# line in the log has the time.
STEPS, STEP_SECONDS = 252, 0.02


@contextlib.contextmanager
def statuses(job):
    """Gives a list that a watch fills with each status of the job, and when it came."""
    seen, connection = [], REAL.connect()
    path = f"/apis/rankwarden.dev/v1alpha1/namespaces/{job.namespace}/nccljobs?watch=1"
    connection.request("GET", path, headers={"Authorization": f"Bearer {REAL.token}"})
    response = connection.getresponse()

    def follow():
        for event in map(json.loads, response):
            seen.append((time.time(), event["object"].get("status", {})))
            if event["type"] == "DELETED":
                return connection.close()

    threading.Thread(target=follow, daemon=True).start()
    yield seen
    job.delete()


def named(seen, cause):
    at, status = wait_for(lambda: next((it for it in seen if causes(it[1])), None), "an incident")
    assert causes(status) == [(cause, str(CULPRIT))], status
    return at


def born(pid):
    """When a process began, in Unix seconds."""
    ticks = int(stat_fields(pid)[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def killed(name):
    job = Job.of(demo(name, *FOREVER, **SHAPE))
    with statuses(job) as seen:
        job.until("Running", 1)
        job.trains_on(1)
        pods, pod_of = job.uids(), lambda rank: f"{name}-{rank // RANKS_PER_POD}"
        pid = rank_process(pod_of(CULPRIT), CULPRIT)
        at = time.time()
        os.kill(pid, signal.SIGKILL)
        time.sleep(1)  # looking would take the cores that the restart needs
        job.until("Running", 2)
        job.until_logged(pod_of(0), "resuming")
        assert job.uids() == pods
        last = max(born(rank_process(pod_of(rank), rank)) for rank in range(PODS * RANKS_PER_POD))
        return {"crash named": named(seen, "crashed") - at, "next processes": last - at}


def planted(name, fault):
    flags = (
        f"--fault={fault}:{CULPRIT}",
        f"--steps={STEPS}",
        f"--step-time={STEP_SECONDS * 1000:.0f}ms",
    )
    job = Job.of(demo(name, *flags, **SHAPE))
    with statuses(job) as seen:
        at = named(seen, fault)
        job.until_logged(f"{name}-0", "step 150")
        query = "container=trainer&timestamps=true"
        log = REAL.call("GET", "pods", f"{name}-0/log", job.namespace, query=query)
        stamp = next(line for line in log.splitlines() if "step 150" in line).split()[0]
        return {f"{fault} named": at - datetime.fromisoformat(stamp).timestamp() - STEP_SECONDS}


def main():
    install(REAL, {"replicas": 1}, "--wait")
    figures = {}
    for turn in range(TURNS):
        results = killed(f"killed-{turn}")
        for fault in ("mismatch", "nan"):
            results |= planted(f"{fault}-{turn}", fault)
        for name, seconds in results.items():
            figures.setdefault(name, []).append(seconds)
    for name, times in figures.items():
        print(f"{name:<16}{median(times):6.2f} s  ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""One operator under a large job's reports, over TLS. See docs/performance.md.

    benchmarks/scale.py RANKWARDEN AGENTS [SLOTS...]

AGENTS is the example of rankwarden-transport. Each size, by default 205 and 2048, gets a new
control plane and operator. The job is healthy until a round of times has passed, or for HEALTHY
seconds if that is in the environment. Then it crashes, hangs and disagrees, and last its operator
is killed and started again.
"""

import os
import subprocess
import sys
import threading
import time
from collections import Counter

from plane import HOST, authority, cpu_seconds, listed, peak_megabytes, plane, wait_for

RANKS_PER_POD = 8
# Longer than a request's timeout and the pause before the next.
QUIET = 6
# Every fault is followed by another attempt, at once.
SPEC = {
    "ranksPerPod": RANKS_PER_POD,
    "watch": {"stallTimeout": "5s"},
    "recovery": {
        "rules": [{"causes": ["mismatch"], "action": "restart"}],
        "backoff": "1ms",
    },
}


class Agents:
    """The simulator's process, and what it has said."""

    def __init__(self, program, cluster, slots):
        folder, self.said = cluster.folder / "agents", {}
        folder.mkdir()

        def prepare(slot):
            pod = cluster.run_pod(f"job-{slot}", slot)
            (folder / f"{slot}.token").write_text(cluster.api.agent_token(pod))
            return authority(pod)

        (folder / "ca.crt").write_text(cluster.each(prepare, range(slots))[0])
        url = f"https://{HOST}:{cluster.operator.port}"
        self.errors = folder / "errors"
        with self.errors.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.process = subprocess.Popen([program, url, folder, str(slots)], text=True, **pipes)
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self):
        for event, attempt, value in map(str.split, self.process.stdout):
            self.said[event, int(attempt)] = float(value)

    def until(self, event, attempt):
        wait_for(lambda: (event, attempt) in self.said, f"{event} {attempt}")
        return self.said[event, attempt]

    def plant(self, fault, attempt):
        print(fault, attempt, file=self.process.stdin, flush=True)
        return time.time()

    def failures(self):
        return len(self.errors.read_text().splitlines())

    def settle(self):
        """Waits until no request has failed for a while."""
        began, last = time.time(), lambda: self.errors.stat().st_mtime
        wait_for(lambda: time.time() - max(began, last()) > QUIET, "requests to get through")


def healthy(cluster, agents, slots):
    operator = cluster.operator.process
    period = min(max(slots * RANKS_PER_POD // 128, 5), 120)
    agents.settle()
    cluster.calls()
    failures, began = agents.failures(), time.monotonic()
    before = [cpu_seconds(it) for it in (operator, agents.process)]
    time.sleep(float(os.environ.get("HEALTHY", period)))
    took = time.monotonic() - began
    ours, theirs = (
        cpu_seconds(it) - at for it, at in zip((operator, agents.process), before, strict=True)
    )
    print(
        f"  healthy for {took:.0f} s: {ours / took:.3f} cores (the simulator {theirs / took:.3f})"
    )
    print(f"    at most {peak_megabytes(operator):.0f} MB; API calls: {listed(cluster.calls())}")
    print(f"    requests that failed: {agents.failures() - failures}", flush=True)
    assert "incidents" not in cluster.status("job")


def strike(cluster, agents, fault, attempt):
    def verdict(status):
        incidents = [it for it in status.get("incidents", []) if it["attempt"] == attempt]
        return incidents[0] if incidents else status.get("suspicion")

    operator = cluster.operator.process
    before, planted = cpu_seconds(operator), agents.plant(fault, attempt)
    status, named = cluster.when("job", verdict, f"a verdict on {fault}")
    found = verdict(status)["cause"], verdict(status).get("culpritRanks")
    assert found == (fault, f"{agents.until('culprit', attempt):.0f}"), verdict(status)
    started = agents.until("started", attempt + 1)
    cluster.when("job", lambda it: it["attempt"] == attempt + 1, "the next attempt")
    # A crash needs only the culprit's report, which is sent at once.
    reported = planted if fault == "crashed" else agents.until("reported", attempt)
    print(
        f"  {fault}: in status {named - planted:.2f} s after the fault and {named - reported:.2f} s"
        f" after the reports; all slots run again after {started - planted:.2f} s"
    )
    cpu, peak = cpu_seconds(operator) - before, peak_megabytes(operator)
    time.sleep(2)
    print(f"    {cpu:.1f} s of CPU; at most {peak:.0f} MB; {listed(cluster.calls())}", flush=True)


def take_over(cluster, agents, slots):
    incidents = cluster.status("job")["incidents"]
    cluster.operator.kill()
    began, calls = time.time(), Counter()
    operator = cluster.operator.start().process

    def has_heard_all():
        calls.update(cluster.calls())
        return calls["create tokenreviews"] >= slots

    wait_for(has_heard_all, "every agent to be heard")
    print(f"  a new operator has checked {slots} tokens after {time.time() - began:.2f} s")
    agents.settle()
    calls.update(cluster.calls())
    print(f"    at most {peak_megabytes(operator):.0f} MB; {listed(calls)}", flush=True)
    status = cluster.status("job")
    assert status["incidents"] == incidents and "suspicion" not in status, status


def main(binary, program, sizes):
    for slots in sizes:
        print(f"{slots} agents, {slots * RANKS_PER_POD} ranks", flush=True)
        with plane(binary) as cluster:
            cluster.add_nodes(slots)
            cluster.create("job", slots, **SPEC)
            agents = Agents(program, cluster, slots)
            try:
                agents.until("started", 1)
                healthy(cluster, agents, slots)
                for attempt, fault in enumerate(["crashed", "absent", "mismatch"], 1):
                    strike(cluster, agents, fault, attempt)
                take_over(cluster, agents, slots)
            except Exception:
                print("The operator's log ends:", cluster.operator.log[-2000:], file=sys.stderr)
                raise
            finally:
                agents.process.kill()
                agents.process.wait()


if __name__ == "__main__":
    match sys.argv[1:]:
        case [binary, program, *sizes] if all(size.isdigit() for size in sizes):
            main(binary, program, [int(size) for size in sizes] or [205, 2048])
        case _:
            sys.exit(__doc__)

#!/usr/bin/env python3
"""The operator's API calls for one restart, in jobs of several sizes. See docs/performance.md.

    benchmarks/restarts.py RANKWARDEN [JOBSxPODS...]

By default the cases are 1x10, 1x1000 and 200x2. In each job a rank is killed, and then a pod is
deleted. The API server's audit log counts the calls.
"""

import contextlib
import json
import sys
import threading
import time

from plane import cpu_seconds, listed, peak_megabytes, plane, trust, wait_for

RUNNING, KILLED = {"state": "running"}, {"state": "exited", "exit": {"signal": 9}, "since": 0}


class Agent:
    """That of a pod with one rank, which starts and stops in no time."""

    def __init__(self, cluster, job, slot, name=None):
        pod = cluster.run_pod(name or f"{job}-{slot}", slot)
        self.token, self.tls = cluster.api.agent_token(pod), trust(pod)
        self.operator, self.sequence = cluster.operator, 0
        self.slot, self.attempt, self.process, self.connection = slot, 0, None, None

    def report(self):
        self.sequence += 1
        self.connection = self.connection or self.operator.connect(self.tls)
        launcher = {"attempt": self.attempt, "empty": self.process != RUNNING, "free_port": 20_000}
        ranks = [{"rank": self.slot, "process": self.process}] if self.process else []
        report = {"version": 2, "launcher": launcher, "ranks": ranks, "sequence": self.sequence}
        report["saved_bundle"] = {"number": 99}
        headers = {"Authorization": f"Bearer {self.token}"}
        self.connection.request("POST", "/v1/report", json.dumps(report).encode(), headers)

    def read_answer(self):
        response = self.connection.getresponse()
        answer = response.read()
        if response.status != 200:
            self.connection.close()
            self.connection = None
            return
        order = json.loads(answer)["order"]
        if order["kind"] == "run" and order["attempt"] > self.attempt:
            self.attempt, self.process = order["attempt"], RUNNING
        elif order["kind"] == "stop" and order["attempt"] >= self.attempt:
            self.attempt, self.process = order["attempt"], None


@contextlib.contextmanager
def reporting(agents):
    """Each agent reports once a second."""
    stop = threading.Event()

    def play():
        due = time.monotonic()
        while not stop.wait(due - time.monotonic()):
            due = time.monotonic() + 1
            # All reports go first, as the operator may hold an answer back.
            present = list(agents.values())
            for agent in present:
                agent.report()
            for agent in present:
                agent.read_answer()

    player = threading.Thread(target=play)
    player.start()
    try:
        yield
    finally:
        stop.set()
        player.join()


def measure(cluster, count, size):
    jobs = [f"job-{count}x{size}-{number}" for number in range(count)]
    places = [(job, slot) for job in jobs for slot in range(size)]
    operator = cluster.operator.process

    def until_running(attempt, what):
        runs = lambda agent: (agent.attempt, agent.process) == (attempt, RUNNING)
        wait_for(lambda: all(map(runs, list(agents.values()))), f"attempt {attempt}")
        time.sleep(1.5)  # for what is written after the ranks have started
        calls = cluster.calls()
        print(f"  {what}: {calls.total() / count:.4g} a job ({listed(calls, count)})", flush=True)

    print(f"{count} of {size} pods", flush=True)
    cluster.add_nodes(size)
    cluster.calls()
    cluster.each(lambda job: cluster.create(job, size, recovery={"backoff": "1ms"}), jobs)
    agents = dict(zip(places, cluster.each(lambda it: Agent(cluster, *it), places), strict=True))
    with reporting(agents):
        until_running(1, "start")
        before = cpu_seconds(operator)
        time.sleep(3)
        cores = (cpu_seconds(operator) - before) / 3
        print(f"  healthy for 3 s: {listed(cluster.calls())}; {cores:.2f} cores")
        for job in jobs:
            agents[job, 0].process = KILLED
        until_running(2, "a killed rank")
        for job in jobs:
            del agents[job, size - 1]
        last = lambda job: f"{job}-{size - 1}"
        delete = lambda job: cluster.api.delete(
            "pods", last(job), "default", "gracePeriodSeconds=0"
        )
        cluster.each(delete, jobs)
        new = cluster.each(lambda job: Agent(cluster, job, size - 1, f"{last(job)}-r2"), jobs)
        agents |= {(job, size - 1): agent for job, agent in zip(jobs, new, strict=True)}
        until_running(3, "a deleted pod")
    print(f"  at most {peak_megabytes(operator):.0f} MB", flush=True)
    cluster.each(lambda job: cluster.api.delete("nccljobs", job, "default"), jobs)
    for agent in agents.values():
        agent.connection.close()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with plane(sys.argv[1]) as cluster:
        for case in sys.argv[2:] or ["1x10", "1x1000", "200x2"]:
            measure(cluster, *map(int, case.split("x")))

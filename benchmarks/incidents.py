#!/usr/bin/env python3
"""The operator's memory and `kubectl rankwarden incidents` with many stored incidents.

    benchmarks/incidents.py BINARY [COUNT]

The peer is `kubectl get incidents`. See docs/performance.md.
"""

import os
import subprocess
import sys
import time
from statistics import median

from plane import peak_megabytes, plane, wait_for

NAMESPACES = 20


def incident(number):
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    frames = [
        f"/opt/site-packages/torch/nn/modules/module.py:{it} in _call_impl" for it in range(20)
    ]
    summary = (
        "Rank 3 failed with RuntimeError: CUDA error: an illegal memory access, at train.py:42."
    )
    job = f"job-{number // 5}"
    spec = {
        "job": {"kind": "NcclJob", "name": job, "uid": job},
        "number": number % 5 + 1,
        "attempt": 1,
        "cause": "cuda-error",
        "action": "restart",
        "culpritRanks": "3",
        "node": f"n{number % 500}",
        "summary": summary,
        "evidence": [f"output of rank 3: {summary}"] * 5,
        "decision": "Restarting all ranks (restart 1 of 10).",
        "detectedAt": now,
        "actedAt": now,
        "stack": frames,
        "errorLines": [summary] * 5,
        "program": f"{number // 5:016x}",
    }
    labels = {"rankwarden.dev/job": job, "rankwarden.dev/counts-against-node": "true"}
    metadata = {"name": f"{job}-{number}", "labels": labels}
    kind = {"apiVersion": "rankwarden.dev/v1alpha1", "kind": "Incident"}
    return kind | {"metadata": metadata, "spec": spec}


def seconds(command, kubeconfig, lines):
    began = time.monotonic()
    env = os.environ | {"KUBECONFIG": str(kubeconfig)}
    printed = subprocess.run(command, env=env, check=True, capture_output=True).stdout
    assert printed.count(b"\n") == lines, printed[:999]
    return time.monotonic() - began


def main(binary, count=10_000):
    count = int(count)
    with plane(binary) as it:
        for number in range(NAMESPACES):
            it.api.create("namespaces", {"metadata": {"name": f"team-{number}"}})
        store = lambda n: bool(it.api.create("incidents", incident(n), f"team-{n % NAMESPACES}"))
        # One too many, so that the new leader shows when it has read them all.
        it.each(store, range(count + 1))
        print(f"operator before: {peak_megabytes(it.operator.process):.0f} MB")
        it.operator.kill()
        it.operator.env["RANKWARDEN_SETTINGS"] = f'{{"incidents": {{"maxCount": {count}}}}}'
        it.operator.start()
        wait_for(lambda: it.calls()["delete incidents"], "the new leader to read the record")
        print(f"operator with {count}: {peak_megabytes(it.operator.process):.0f} MB")
        for command, lines in [
            ([binary, "incidents", "-A"], count + 1),
            ([binary, "nodes"], min(count, 500) + 1),
            (["kubectl", "get", "incidents", "-A"], count + 1),
        ]:
            times = [seconds(command, it.api.kubeconfig, lines) for _ in range(5)]
            name = " ".join([os.path.basename(command[0]), *command[1:]])
            print(f"{name}: {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])

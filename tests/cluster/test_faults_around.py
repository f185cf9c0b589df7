"""Faults of the network and of whole machines, on real nodes."""

import contextlib
import os
import signal

from jobs import (
    FOREVER,
    REAL,
    Job,
    causes,
    condition,
    demo,
    firewall,
    pod_spec,
    processes,
)
from support.waiting import wait_for

OPERATOR = ["tcp dport 443", "tcp sport 443"]


def test_a_pod_cut_off_from_the_operator_restarts_nothing_but_one_cut_off_from_its_peers_does():
    job = Job.of(
        demo("cut", *FOREVER, replicas=3, watch={"stallTimeout": "3s", "busyTimeout": "3s"})
    )
    job.until("Running", 1)
    job.trains_on()
    version = job.get()["metadata"]["resourceVersion"]
    firewall("cut-1", *OPERATOR)
    # At a checkpoint a second, this is past every deadline and the life of a report.
    job.trains_on(14)
    assert "cannot report" in job.kubectl("logs", "cut-1", "-c", "rankwarden-agent")
    assert job.get()["metadata"]["resourceVersion"] == version

    peers = ", ".join(job.pods()[name]["status"]["podIP"] for name in ["cut-0", "cut-2"])
    firewall("cut-1", f"ip saddr {{ {peers} }}", f"ip daddr {{ {peers} }}")
    (incident,) = wait_for(lambda: job.status().get("incidents"))
    firewall("cut-1")
    assert incident["action"] == "restart" and incident["cause"] in ("link", "unknown")
    job.trains_on()
    job.delete()


def test_a_node_that_dies_loses_its_slot_to_another():
    resource = demo("orphan", *FOREVER, watch={"stallTimeout": "3s"}, spares=1)
    on_doomed = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-4"]}]}
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
    pod_spec(resource)["terminationGracePeriodSeconds"] = 1
    pod_spec(resource)["tolerations"] = [{"key": "doomed", "operator": "Exists"}]
    pod_spec(resource)["affinity"] = {
        "nodeAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [
                {"weight": 100, "preference": on_doomed}
            ]
        },
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]},
    }
    job = Job.of(resource)
    job.until("Running", 1)
    wait_for(lambda: job.status()["readySpares"])
    job.trains_on()
    (slot,) = (slot for slot in range(2) if job.holder(slot)[1] == "node-4")
    pod, _ = job.holder(slot)
    # A dead machine closes no connection.
    firewall(pod, "")
    for pid in [int((REAL.folder.parent / "kubelet-4.pid").read_text()), *processes(pod)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)

    status = job.until("Running", 2)
    assert (causes(status), status["restarts"]) == ([("preempted", str(slot))], 0)
    assert status["incidents"][0]["node"] == "node-4" and job.holder(slot)[0] == "orphan-s0"
    job.trains_on()
    assert "its node node-4 does not answer" in job.until_event("Terminating")
    assert condition(job.status(), "PodsStuck")["status"] == "True"
    REAL.delete("pods", pod, job.namespace, "gracePeriodSeconds=0")
    job.delete()

"""Bad and slow nodes, and jobs that change their size, on real nodes with one GPU each."""

import os
import subprocess

import pytest

from api import TAINT
from jobs import FOREVER, REAL, Job, causes, demo, kubectl, pod_spec, trainer, with_python
from support.waiting import wait_for

pytestmark = [pytest.mark.xdist_group("alone"), pytest.mark.usefixtures("alone")]

NODES = ["node-1", "node-2", "node-3"]
# Each connection stops after a few hundred steps, as over a link that fails under load.
STALLS = "ct bytes > 300000"
IS_SLOW = "limit rate over 8 mbytes/second"
QUICK = {"backoff": "1ms", "nodeCheck": {"timeout": "100s"}}


def drop(condition=None, nodes=()):
    """Drops such packets between these nodes' pods and others. Agents still reach the operator."""
    ranges = ", ".join(f"10.88.{node[-1]}.0/24" for node in nodes)
    rules = [f"ip {end} {{ {ranges} }} {condition} drop" for end in ("saddr", "daddr") if nodes]
    # The first rule has the kernel count the bytes of all new connections.
    rules = [
        "ct bytes > 0",
        "tcp dport { 443, 8443 } accept",
        "tcp sport { 443, 8443 } accept",
        *rules,
    ]
    chain = "type filter hook forward priority 0\n" + "\n".join(rules)
    table = "table inet faults\ndelete table inet faults\n"
    table += f"table inet faults {{\nchain forward {{\n{chain}\n}}\n}}\n"
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)


@pytest.fixture(autouse=True)
def healthy_nodes():
    drop()
    yield
    drop()
    kubectl("delete", "nodequarantines", "--all")
    kubectl("uncordon", *NODES)
    wait_for(lambda: all(TAINT not in REAL.taints(node) for node in NODES))


def on_gpus(name, *flags, **spec):
    resource = demo(name, *flags, **spec)
    trainer(resource)["resources"] = {"limits": {"nvidia.com/gpu": "1"}}
    return resource


def running(resource):
    """The job, once it trains and its spares are ready."""
    job = Job.of(resource)
    job.until("Running", 1)
    wait_for(lambda: job.status()["readySpares"] == resource["spec"].get("spares", 0))
    return job


def plugin(job, *args):
    command = [os.environ["RANKWARDEN_BINARY"], *args, job.name, "--namespace", job.namespace]
    return subprocess.check_output(command, text=True)


def test_a_node_whose_network_stalls_is_found_and_a_spare_takes_over():
    flags = ["--steps=2500", "--step-time=5ms"]
    job = running(on_gpus("stalls", *flags, spares=1, watch={"stallTimeout": "3s"}, recovery=QUICK))
    _, node = job.holder(1)
    drop(STALLS, [node])
    status = job.until("Succeeded", 3)

    second, first = status["incidents"]
    assert {first["cause"], second["cause"]} <= {"unknown", "link"} and "node" not in first
    assert (second["node"], second["quarantine"]) == (node, f"Quarantined {node}.")
    check = status["nodeCheck"]
    assert (check["trigger"], check["outcome"], check["nodes"]) == (
        "RepeatedFault",
        "BadNode",
        [node],
    )
    assert second["evidence"][0] == f"node check: {check['summary']}"
    assert job.holder(1)[0] == "stalls-s0"
    assert check["summary"] in " ".join(plugin(job, "why").split())
    assert job.until_event("NodeCheckFailed") == check["summary"]
    (record,) = (
        it for it in REAL.list("incidents", job.namespace).values() if it["spec"]["number"] == 2
    )
    assert record["spec"]["node"] == node
    # The probe would pass, as it does not touch the network.
    wait_for(lambda: "does not test the node's network" in REAL.quarantine(node).get("message", ""))
    assert TAINT in REAL.taints(node)
    job.delete()


def test_a_job_passes_its_preflight_check_and_one_on_request_finds_a_slow_node():
    recovery = {"nodeCheck": {"preflight": True, "timeout": "150s"}}
    job = running(on_gpus("slow", "--steps=750", "--step-time=20ms", spares=1, recovery=recovery))
    assert job.until_event("NodeCheckPassed").startswith("All 3 nodes passed.")
    _, node = job.holder(0)
    drop(IS_SLOW, [node])
    said = plugin(job, "restart", "--check")
    assert said.startswith(f"Node {node} failed with "), said
    status = job.until("Succeeded", 2)
    (incident,) = status["incidents"]
    assert (incident["node"], incident["action"], status["restarts"]) == (node, "quarantine", 0)
    assert job.holder(0)[0] == "slow-s0" and TAINT in REAL.taints(node)
    job.delete()


def test_with_the_fault_on_every_node_nobody_is_blamed():
    drop(STALLS, NODES)
    recovery, watch = QUICK | {"nodeCheck": {"timeout": "36s"}}, {"stallTimeout": "3s"}
    job = Job.of(on_gpus("fabric", *FOREVER[:1], replicas=3, watch=watch, recovery=recovery))
    assert "3 of 3 nodes failed" in job.until_event("NodeCheckFailed")
    drop()
    status = job.until("Running")
    assert (status["nodeCheck"]["trigger"], status["nodeCheck"]["outcome"]) == (
        "RepeatedFault",
        "Fabric",
    )
    assert not any("node" in incident for incident in status["incidents"])
    assert not REAL.list("nodequarantines") and "avoidedNodes" not in status
    job.delete()


def test_a_slow_node_is_replaced_and_then_quarantined():
    rule = {"causes": ["straggler"], "action": "quarantine", "slowFor": "5s"}
    resource = with_python(on_gpus("drags", spares=1, recovery={"rules": [rule]}))
    script = 'pause=1ms; [ "$NODE" = node-2 ] && pause=100ms; exec /rankwarden/files/rankwarden '
    script += "demo-trainer --checkpoints=/checkpoints --steps=100000000 --step-time=$pause"
    node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    trainer(resource).update(command=["/bin/sh", "-c", script], env=[node])
    # The spare gets the node that is left.
    prefers = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-2"]}]}
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": prefers}]
    }
    pod_spec(resource)["affinity"] = {"nodeAffinity": preferred}
    job = Job.of(resource, "privileged")
    (incident,) = job.until("Running", 2)["incidents"]
    assert (incident["cause"], incident["node"]) == ("straggler", "node-2")
    assert "node-2" not in [job.holder(slot)[1] for slot in range(2)]
    assert TAINT not in REAL.taints("node-2")
    assert "node node-2 was its cause" in job.until_event("SlowNodeConfirmed")
    wait_for(lambda: TAINT in REAL.taints("node-2"))
    assert job.status()["attempt"] == 2
    job.delete()


def test_a_job_shrinks_when_it_loses_a_node_and_grows_when_that_returns():
    resize = {"shrinkAfter": "20s", "growAfter": "1s"}
    job = running(on_gpus("sizes", *FOREVER, replicas=3, minReplicas=2, resize=resize))
    assert (job.status()["ranks"], job.status()["activeSlots"]) == (3, "0-2")
    job.trains_on(1)
    job.edit(resize={"shrinkAfter": "2s"})
    pod, node = job.holder(0)
    kubectl("cordon", node)
    job.kubectl("delete", "pod", pod, "--wait=false")
    status = job.until("Running", 2, "runs on 2 of 3 pods")
    assert (status["ranks"], status["activeSlots"], causes(status)) == (
        2,
        "1-2",
        [("preempted", "0")],
    )
    job.until_logged(job.holder(1)[0], " loss ")

    kubectl("uncordon", node)
    status = job.until("Running", 3)
    assert (status["ranks"], status["activeSlots"], status["restarts"]) == (3, "0-2", 0)
    job.until_logged(job.holder(0)[0], "resuming from the checkpoint")
    reasons = [reason for reason, _ in job.events()]
    assert (reasons.count("Incident"), reasons.count("Resizing")) == (1, 1)
    assert "nodeCheck" not in job.status()
    job.delete()

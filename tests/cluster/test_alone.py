"""Quarantines, and faults of the operator itself, on real nodes. They touch what all jobs share."""

import os
import signal
import tarfile
from collections import Counter

import pytest

from api import TAINT, node_quarantine
from jobs import (
    FOREVER,
    REAL,
    Job,
    causes,
    container_process,
    demo,
    kill_rank,
    kubectl,
    leader,
    rank_process,
    trainer,
)
from operators import NAMESPACE, Operator, analyze, install
from saboteur import Saboteur
from support.waiting import wait_for

pytestmark = [pytest.mark.xdist_group("alone"), pytest.mark.usefixtures("alone")]


def on_gpus(name, *flags, **spec):
    """Each pod takes a node's one GPU."""
    resource = demo(name, *flags, **spec)
    trainer(resource)["resources"] = {"limits": {"nvidia.com/gpu": "1"}}
    return Job.of(resource)


def test_a_gpu_fault_quarantines_its_node_a_spare_takes_over_and_the_node_comes_back(tmp_path):
    job = on_gpus("ecc", "--fault=gpu-fault:1", "--steps=400", "--step-time=30ms", spares=1)
    job.until("Running", 1)
    (survivor, _), (lost, node) = job.holder(0), job.holder(1)
    uids = wait_for(lambda: len(job.pods()) == 3 and job.uids())
    status = job.until("Succeeded", 2)
    (incident,) = status["incidents"]
    assert (causes(status), incident["node"], status["restarts"]) == ([("gpu-fault", "1")], node, 0)
    assert incident["quarantine"] == f"Quarantined {node}."
    assert [job.uids()[job.holder(slot)[0]] for slot in range(2)] == [
        uids[survivor],
        uids["ecc-s0"],
    ]

    told = [
        ("NodeQuarantined", incident["summary"]),
        ("NodeReleased", "The node has passed its probe."),
    ]
    wait_for(lambda: REAL.events(node) == told and not REAL.list("nodequarantines"))
    assert TAINT not in REAL.taints(node)

    # The culprit's pod is gone, and its evidence is not.
    wait_for(lambda: lost not in job.pods())
    pod, folder = incident["bundle"].split(":")
    export = ["exec", "--namespace", NAMESPACE, pod, "--", "rankwarden", "bundle", folder]
    (bundle := tmp_path / "bundle.tar.gz").write_bytes(kubectl(*export, text=False))
    verdict = analyze(bundle)
    assert [verdict[key] for key in ("cause", "action", "summary", "node")] == [
        incident[key] for key in ("cause", "action", "summary", "node")
    ]
    with tarfile.open(bundle) as files:
        assert b"ECC error" in files.extractfile("slot-1/rank-1/output.log").read()
        assert any(
            name.startswith("slot-1/rank-1/") and name.endswith(".page")
            for name in files.getnames()
        )
    job.delete()


def test_training_outlasts_its_agent_and_the_leader_and_a_fault_in_the_outage_is_handled(values):
    job = Job.of(demo("outage", *FOREVER))
    job.until("Running", 1)
    job.trains_on()
    version, uids = job.get()["metadata"]["resourceVersion"], job.uids()

    # An upgrade replaces both replicas. It also makes the probe our own check, which finds no GPU.
    install(REAL, values | {"quarantine": {"wait": "1s"}}, "--wait")
    REAL.create("nodequarantines", node_quarantine("node-3", release="automatic"))
    os.kill(container_process("outage-1", "agent"), signal.SIGKILL)
    wait_for(lambda: REAL.quarantine("node-3").get("phase") == "ProbeFailed", "the probe")
    assert "driver" in REAL.quarantine("node-3")["message"] and TAINT in REAL.taints("node-3")
    REAL.delete("nodequarantines", "node-3")
    wait_for(lambda: TAINT not in REAL.taints("node-3"))
    job.trains_on()
    assert (job.get()["metadata"]["resourceVersion"], job.uids()) == (version, uids)

    old = leader()
    frozen = container_process(old, "operator")
    os.kill(frozen, signal.SIGSTOP)
    kill_rank("outage-0", 0)
    assert causes(job.until("Running", 2)) == [("crashed", "0")]
    assert leader() != old
    # It wakes up believing that it leads, and that attempt 1 runs.
    os.kill(frozen, signal.SIGCONT)
    wait_for(lambda: "stands by" in kubectl("logs", "--namespace", NAMESPACE, old))
    job.trains_on()
    assert (job.status()["attempt"], job.uids()) == (2, uids)
    job.delete()


def test_an_operator_that_is_killed_at_every_step_still_restarts_and_quarantines_once(
    values, tmp_path
):
    job = on_gpus(
        "killed",
        *FOREVER,
        spares=1,
        recovery={"backoff": "1ms", "rules": [{"exitCodes": [130], "action": "quarantine"}]},
    )
    job.until("Running", 1)
    job.trains_on(1)
    uids = wait_for(lambda: job.status()["readySpares"] and job.uids())
    _, node = job.holder(1)
    before = len(REAL.events(node))

    # The Service is pointed at an operator outside the cluster.
    kubectl("scale", "--namespace", NAMESPACE, "deployment/rankwarden", "--replicas=0")
    # They would wait for a replica to take their bundles.
    kubectl("delete", "pods", "--namespace", NAMESPACE, "--all", "--now", "--ignore-not-found")
    wait_for(lambda: not REAL.list("pods", NAMESPACE))
    saboteur = Saboteur(REAL)
    saboteur.operator = operator = Operator(REAL, tmp_path, values, saboteur.server_port).start()
    route = {
        "metadata": {"name": "outside", "labels": {"kubernetes.io/service-name": "rankwarden"}}
    }
    route |= {"addressType": "IPv4", "endpoints": [{"addresses": ["10.88.0.1"]}]}
    REAL.create(
        "endpointslices",
        route | {"ports": [{"name": "sidecars", "port": operator.port}]},
        NAMESPACE,
    )
    try:
        saboteur.is_armed = True
        kill_rank("killed-0", 0)
        job.until("Running", 2)
        job.trains_on(1)
        os.kill(rank_process("killed-1", 1), signal.SIGINT)
        status = job.until("Running", 3)
        job.trains_on(1)
        wait_for(lambda: len(REAL.events(node)) == before + 2 and not REAL.list("nodequarantines"))
        wait_for(lambda: len(job.events()) == 6)
    finally:
        with saboteur.lock:
            saboteur.is_armed = False
            operator.kill()
        saboteur.shutdown()
        print(operator.log)
        REAL.delete("endpointslices", "outside", NAMESPACE)
        kubectl("scale", "--namespace", NAMESPACE, "deployment/rankwarden", "--replicas=2")

    assert saboteur.kills >= 2 * len(saboteur.writes) > 40
    assert (causes(status), status["restarts"]) == ([("crashed", "1"), ("crashed", "0")], 2)
    assert [job.uids()[job.holder(slot)[0]] for slot in range(2)] == [
        uids["killed-0"],
        uids["killed-s0"],
    ]
    assert job.log("killed-0").count("resuming") == 2
    assert Counter(reason for reason, _ in job.events()) == {
        "AttemptStarted": 3,
        "Incident": 2,
        "NodeBlamed": 1,
    }
    pods = f"/api/v1/namespaces/{job.namespace}/pods"
    quarantines = "/apis/rankwarden.dev/v1alpha1/nodequarantines"
    probes = f"/api/v1/namespaces/{NAMESPACE}/pods"
    is_record = lambda path: path.endswith(("/status", "/events")) or "/incidents" in path
    steps = [it for it in saboteur.writes if not is_record(it[1])]
    records = REAL.list("incidents", job.namespace).values()
    assert sorted(it["spec"]["number"] for it in records) == [1, 2]
    taint = ("PATCH", f"/api/v1/nodes/{node}")
    assert steps[:2] == [("POST", quarantines), taint]
    moves = [("PATCH", f"{pods}/killed-s0"), ("DELETE", f"{pods}/killed-1"), ("POST", pods)]
    assert Counter(steps[2:]) == Counter(
        [*moves, ("POST", probes), taint, ("DELETE", f"{quarantines}/{node}")]
    )
    assert TAINT not in REAL.taints(node)
    job.delete()

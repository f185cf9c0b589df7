"""Quarantine's limits and the administrator's hand, on the control plane alone."""

import json

import pytest

from api import TAINT, node_quarantine
from operators import NAMESPACE
from stage import ECC, FINISHED, GPU, KILLED, exited
from support.waiting import wait_for
from users import READ, User, rule

pytestmark = pytest.mark.xdist_group("stage")
THEIRS = {"key": "theirs", "effect": "PreferNoSchedule"}


def tainted(stage):
    nodes = stage.api.list("nodes").items()
    return {name for name, node in nodes if TAINT in json.dumps(node["spec"])}


def test_twenty_faulty_nodes_at_once_stop_at_the_cap(stage):
    stage.start(100)
    jobs = [stage.job(replicas=1) for _ in range(20)]
    for job in jobs:
        job.until("Running", 1)
    sidecars = [stage.sidecar(job, 0) for job in jobs]
    faulty = [job.holder(0)[1] for job in jobs]
    for sidecar in sidecars:
        sidecar.end(ECC)
    rulings = [job.until("Running", 2)["incidents"][0]["quarantine"] for job in jobs]

    out = tainted(stage)
    assert len(out) == 5 and out < set(faulty)
    for job, node, ruling in zip(jobs, faulty, rulings, strict=True):
        spared = (
            f"Avoiding {node} without a quarantine: "
            "the limit of 5 quarantined nodes (quarantine.maxNodes) is reached."
        )
        assert ruling == (f"Quarantined {node}." if node in out else spared)
        assert job.holder(0)[1] not in {node, *out}
    reported = lambda: [n for n in faulty if stage.api.quarantine(n).get("phase") == "Reported"]
    stage.until(lambda: len(reported()) == 15)
    for node in out:
        stage.api.delete("nodequarantines", node)
    stage.until(lambda: not tainted(stage), "releases at the cap")


@pytest.mark.parametrize(
    ("settings", "is_cordoned", "why"),
    [
        (
            {"maxPerHour": 0},
            False,
            "the limit of 0 quarantines per hour (quarantine.maxPerHour) is reached",
        ),
        (
            {"reportOnly": True},
            False,
            "quarantines are only reported in this cluster (quarantine.reportOnly)",
        ),
        ({}, True, "someone else has cordoned the node"),
    ],
)
def test_a_node_that_is_spared_is_reported_and_avoided(stage, settings, is_cordoned, why):
    stage.start(1, quarantine=settings)
    job = stage.job(replicas=1)
    job.until("Running", 1)
    stage.api.patch("nodes", "n0", {"spec": {"unschedulable": is_cordoned}})
    stage.fail(job, 0, ECC)
    assert job.until_event("NodeBlamed") == f"Avoiding n0 without a quarantine: {why}."
    job.until("Starting", 2, "0/1 nodes are available")
    stage.until(lambda: why in stage.api.quarantine("n0").get("message", ""))
    assert not tainted(stage)
    stage.api.patch("nodequarantines", "n0", {"spec": {"reportOnly": False}})
    stage.until(lambda: tainted(stage))


def test_an_administrator_quarantines_and_releases_and_only_our_taint_is_lifted(stage):
    stage.start(2, quarantine={"maxNodes": 0, "wait": "1ms"})
    stage.api.patch("nodes", "n0", {"spec": {"taints": [THEIRS]}})
    for node in ["n0", "n1", "typo"]:
        stage.api.kubectl("apply", "-f", "-", input=json.dumps(node_quarantine(node)))
    phases = lambda: [stage.api.quarantine(node).get("phase") for node in ["n0", "n1", "typo"]]
    stage.until(lambda: phases() == ["Quarantined", "Quarantined", "NoSuchNode"])
    assert stage.api.taints("n0") == ["theirs", TAINT]
    assert not stage.api.list("pods", NAMESPACE)

    stage.api.kubectl("delete", "nodequarantine", "n0")
    stage.api.kubectl("taint", "node", "n1", f"{TAINT}-")
    stage.until(lambda: phases() == [None, None, "NoSuchNode"] and not tainted(stage))
    assert stage.api.get("nodes", "n0")["spec"]["taints"] == [THEIRS]
    assert not stage.api.list("nodes", labels=TAINT)
    told = [("NodeQuarantined", "A loud fan."), ("NodeReleased", "The node was released by hand.")]
    stage.until(lambda: stage.api.events("n0") == told == stage.api.events("n1"))


def test_a_monitors_condition_is_evidence_and_a_failed_probe_keeps_the_node_out(stage):
    stage.start(3, quarantine={"wait": "1ms"})
    job = stage.job()
    job.until("Running", 1)
    _, node = job.holder(1)

    def report(status):
        conditions = [
            {"type": "Ready", "status": "True"},
            {"type": "GpuMemWatch", "status": status, "message": "DBE"},
        ]
        stage.api.patch("nodes", f"{node}/status", {"status": {"conditions": conditions}})

    report("True")
    stage.fail(job, 1, KILLED)
    incident = job.until("Running", 2)["incidents"][0]
    assert (incident["cause"], incident["action"]) == ("crashed", "quarantine")
    stage.until(lambda: "while GpuMemWatch" in stage.api.quarantine(node).get("message", ""))
    charge = stage.api.get("nodequarantines", node)["spec"]["incident"]
    assert charge["evidence"][-1] == f"node {node}: GpuMemWatch is true (DBE)"

    report("False")
    probe = stage.probe()
    stage.end_pod(probe, NAMESPACE, 1, message="gpus: ok\nFailed: memory.\n")
    stage.until(lambda: stage.api.quarantine(node)["phase"] == "ProbeFailed")
    assert "Failed: memory (exit code 1)." in stage.api.quarantine(node)["message"]
    assert tainted(stage) == {node}
    stage.api.delete("pods", probe, NAMESPACE)
    stage.end_pod(stage.probe(), NAMESPACE, 0)
    stage.until(lambda: not tainted(stage) and not stage.api.list("nodequarantines"))


def test_recorded_faults_of_different_jobs_quarantine_a_node_and_one_jobs_do_not(stage, tmp_path):
    stage.start(2, quarantine={"jobsToBlame": 2, "release": "manual"})
    for faults, action in [(2, "restart"), (1, "quarantine")]:
        job = stage.job(recovery={"backoff": "1ms"})
        for attempt in range(1, faults + 1):
            job.until("Running", attempt)
            (slot,) = (slot for slot in range(2) if job.holder(slot)[1] == "n1")
            stage.fail(job, slot, exited(1, message="an illegal memory access", cause="cuda-error"))
        stage.until(lambda job=job, faults=faults: job.status()["attempt"] > faults)
        assert [it["action"] for it in job.status()["incidents"]] == [action] * faults
        assert [it["name"] for it in job.status().get("avoidedNodes", [])] == ["n1"] * (faults - 1)
        job.delete()
        # A new leader has only the record to go by.
        stage.operator.kill()
        stage.operator.start()
    assert tainted(stage) == {"n1"}

    admin = User(
        stage.api, tmp_path, "auditor", "default", rule(["incidents"], *READ), everywhere=True
    )
    rows = lambda *flags: [it["action"] for it in admin.json("incidents", "-o=json", *flags)]
    assert rows("-A", "--node=n1", "--cause=cuda-error") == ["restart", "restart", "quarantine"]
    assert rows("-n", job.namespace, "job", "--since=1h") == ["quarantine"]
    assert rows("-n", job.namespace, "nccljob/job", "--since=1h") == ["quarantine"]
    assert rows("-n", job.namespace, "jobset/job") == []
    assert rows("-A", "--node=n0") == rows("-A", "other") == rows("-A", "--until=1h") == []
    _, row = admin("nodes").stdout.splitlines()
    assert row.split()[:3] + row.split()[-1:] == ["n1", "3", "2", "cuda-error=3"]
    stage.operator.kill()
    stage.start(0, incidents={"maxCount": 2})
    wait_for(lambda: rows("-A") == ["restart", "quarantine"], "the oldest record to go")


def test_slots_follow_the_racks_and_the_nearest_spare_takes_over(stage):
    stage.start(6, racks="ba")
    job = stage.job(replicas=4, spares=2, topologyKey="rack")
    job.until("Running", 1)
    stage.until(lambda: job.status()["readySpares"] == 2)
    rack = lambda node: stage.api.get("nodes", node)["metadata"]["labels"]["rack"]
    racks = [rack(job.holder(slot)[1]) for slot in range(4)]
    assert racks == sorted(racks)
    spares = {
        name: rack(pod["spec"]["nodeName"])
        for name, pod in job.pods("rankwarden.dev/spare").items()
    }
    # Left to itself, the first spare would take over.
    last = max(spares)
    slot = racks.index(spares[last])
    stage.fail(job, slot, ECC)
    job.until("Running", 2)
    assert spares[job.holder(slot)[0]] == racks[slot]
    stage.until(lambda: len(job.pods("rankwarden.dev/spare")) == 2)
    for slot in range(4):
        stage.fail(job, slot, FINISHED)
    job.until("Succeeded")
    stage.until(lambda: not job.pods("rankwarden.dev/spare"))


def test_a_job_that_holds_no_gpus_gets_no_node_quarantined(stage):
    stage.start(2)
    job = stage.job(replicas=1, gpus="0")
    job.until("Running", 1)
    stage.fail(job, 0, ECC)
    assert "the job holds no GPUs" in job.until("Running", 2)["incidents"][0]["quarantine"]
    assert not stage.api.list("nodequarantines")


def test_the_probe_claims_gpus_that_are_handed_out_by_dra(stage):
    stage.start(1, quarantine={"wait": "1ms"})
    stage.api.patch(
        "nodes", "n0/status", {"status": {"capacity": {GPU: "0"}, "allocatable": {GPU: "0"}}}
    )
    driver, api = "gpu.nvidia.com", "resource.k8s.io/v1"
    selector = {"cel": {"expression": f"device.driver == '{driver}'"}}
    stage.api.create(
        f"{api}/deviceclasses", {"metadata": {"name": driver}, "spec": {"selectors": [selector]}}
    )
    pool = {"name": "n0", "generation": 1, "resourceSliceCount": 1}
    devices = [{"name": f"gpu-{n}", "attributes": {"type": {"string": "gpu"}}} for n in range(2)]
    spec = {"driver": driver, "nodeName": "n0", "pool": pool, "devices": devices}
    stage.api.create(f"{api}/resourceslices", {"metadata": {"name": "n0"}, "spec": spec})
    try:
        stage.api.create("nodequarantines", node_quarantine("n0", release="automatic"))
        probe = stage.probe()
        # The real scheduler has allocated the claim.
        claim = stage.api.get(f"{api}/resourceclaims", probe, NAMESPACE)
        given = claim["status"]["allocation"]["devices"]["results"]
        assert sorted(it["device"] for it in given) == ["gpu-0", "gpu-1"]
        (container,) = stage.api.get("pods", probe, NAMESPACE)["spec"]["containers"]
        assert "--gpus=2" in container["command"] and "limits" not in container["resources"]
        stage.end_pod(probe, NAMESPACE, 0)
        stage.until(lambda: not tainted(stage))
    finally:
        stage.api.delete(f"{api}/resourceslices", "n0")
        stage.api.delete(f"{api}/deviceclasses", driver)


def test_a_spare_that_fails_its_test_gets_no_slot(stage):
    stage.start(3)
    job = stage.job(replicas=1)
    job.until("Running", 1)
    bad, good = sorted({"n0", "n1", "n2"} - {job.holder(0)[1]})
    stage.bad_nodes.add(bad)
    stage.api.patch("nodes", good, {"spec": {"unschedulable": True}})
    job.edit(spares=1)
    assert f"Node {bad} failed when it was tested alone: GPU 0" in job.until_event("SpareFailed")
    stage.api.patch("nodes", good, {"spec": {"unschedulable": False}})
    assert (job.status()["attempt"], job.status()["readySpares"]) == (1, 0)
    stage.api.delete("pods", job.holder(0)[0], job.namespace)
    job.until("Running", 2)
    assert job.holder(0)[1] != bad and not tainted(stage)

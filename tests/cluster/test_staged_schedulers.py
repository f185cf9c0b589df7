"""Kueue and gang schedulers, played by the test. test_controllers.py has the real Kueue."""

import pytest
from kinds import define, resource

from jobs import condition
from stage import FINISHED

pytestmark = pytest.mark.xdist_group("stage")
KUEUE = "kueue.x-k8s.io/"
WORKLOAD = f"{KUEUE}v1beta2/Workload"


def test_a_job_keeps_one_workload_through_an_eviction_and_a_deactivation(stage):
    """All pods must be made before any has a node."""
    define(stage.api, WORKLOAD)
    stage.start(0)
    labels = {f"{KUEUE}queue-name": "team", f"{KUEUE}max-exec-time-seconds": "99"}
    job = stage.job(labels=labels, spares=1, recovery={"maxRestarts": 0})

    def group():
        stage.until(lambda: len(job.pods()) == 3)
        pods = [pod["metadata"] for pod in job.pods().values()]
        assert all(labels.items() <= pod["labels"].items() for pod in pods)
        assert {pod["annotations"][f"{KUEUE}pod-group-total-count"] for pod in pods} == {"3"}
        (name,) = {pod["labels"][f"{KUEUE}pod-group-name"] for pod in pods}
        return name

    first = group()
    head = {"apiVersion": f"{KUEUE}v1beta2", "kind": "Workload", "metadata": {"name": first}}
    spec = {"podSets": [{"count": 3, "template": {"spec": {}}}]}
    stage.api.create(resource(WORKLOAD), head | {"spec": spec}, job.namespace)
    edit = lambda **body: stage.api.patch(resource(WORKLOAD), first, body, job.namespace)
    owners = lambda: stage.api.get(resource(WORKLOAD), first, job.namespace)["metadata"]
    (owner,) = stage.until(lambda: owners().get("ownerReferences"), "the job to own it")
    assert (owner["name"], owner.get("controller")) == (job.name, None)
    stage.operator.kill()
    stage.start(3)
    job.until("Running", 1)
    stage.until(lambda: job.status()["readySpares"])
    (spare,) = job.pods("rankwarden.dev/spare")
    stage.api.delete("pods", job.holder(1)[0], job.namespace)
    job.until("Running", 2)
    assert (group(), job.holder(1)[0]) == (first, spare)

    for slot in range(2):
        stage.sidecar(job, slot)
    edit(spec={"active": False})
    why = {"type": "TerminationTarget", "status": "True", "reason": "Deactivated"}
    for name in job.pods():
        stage.api.patch("pods", f"{name}/status", {"status": {"conditions": [why]}}, job.namespace)
    stage.api.call("DELETE", "pods", namespace=job.namespace)
    incident = job.until("Suspended", message="is deactivated")["incidents"][0]
    assert "by Kueue" in incident["summary"] and "culpritRanks" not in incident
    edit(spec={"active": True})
    status = job.until("Running", 3)
    assert (group(), status["restarts"], status["freeRestarts"]) == (first, 0, 2)

    is_last = lambda: "retriable-in-group" in str(job.pods())
    assert not is_last()
    for slot in range(2):
        stage.fail(job, slot, FINISHED)
    assert condition(job.until("Succeeded"), "Complete")["status"] == "True"
    stage.until(is_last, "a pod to let Kueue finish the Workload")


def test_a_gang_scheduler_gets_a_pod_group_before_any_pod(stage):
    stage.start(0)
    for scheduler, api, place, key, more in [
        ("volcano", "volcano.sh/v1beta1", "annotations", "scheduling.k8s.io/group-name", {}),
        (
            "kai-scheduler",
            "run.ai/v2alpha2",
            "annotations",
            "pod-group-name",
            {"queue": "team", "priorityClassName": "train"},
        ),
        (
            "scheduler-plugins-scheduler",
            "x-k8s.io/v1alpha1",
            "labels",
            "scheduling.x-k8s.io/pod-group",
            {},
        ),
    ]:
        kind = f"scheduling.{api}/PodGroup"
        job = stage.job(labels={"kai.scheduler/queue": "team"}, scheduler=scheduler, spares=1)
        job.until("Starting", message="its CRD is not installed")
        assert not job.pods()
        define(stage.api, kind)
        pods = stage.until(lambda job=job: len(it := job.pods()) == 2 and it)
        ((name, group),) = stage.api.list(resource(kind), job.namespace).items()
        assert group["spec"] == {"minMember": 2} | more
        assert group["metadata"]["ownerReferences"][0]["name"] == job.name
        assert {pod["metadata"][place][key] for pod in pods.values()} == {name}

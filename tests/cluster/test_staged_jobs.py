"""Policy, queues and pods that do not run, on the control plane alone."""

import json

import pytest

from jobs import causes, condition
from saboteur import Saboteur
from stage import GPU, KILLED, exited

pytestmark = pytest.mark.xdist_group("stage")


def test_rules_decide_in_order_and_each_decision_says_why(stage):
    stage.start(2)
    rules = [
        {"exitCodes": [75], "action": "restart", "free": True},
        {"causes": ["crashed"], "exitCodes": [3], "action": "hold", "holdFor": "10h"},
        {"causes": ["crashed"], "action": "fail"},
    ]
    job = stage.job(recovery={"maxRestarts": 0, "rules": rules})
    job.until("Running", 1)
    stage.fail(job, 1, exited(75))
    job.until("Running", 2)
    stage.fail(job, 1, exited(3))
    assert job.until("Running", 2, "for 10h, by rule 2")["reason"] == "Holding"
    assert stage.sidecar(job, 0).order["kind"] == "run"
    rules[1]["holdFor"] = "1ms"
    job.edit(recovery={"rules": rules})
    status = job.until("Failed")
    assert (condition(status, "Failed")["reason"], status["observedGeneration"]) == (
        "FailedByRule",
        2,
    )
    assert [it["action"] for it in status["incidents"]] == ["fail", "restart"]
    job.until_event("Failed")
    assert [note.split(". ", 1)[1] for reason, note in job.events() if reason == "Incident"] == [
        "Restarting all ranks (free restart 1 of 50), by rule 1.",
        "Leaving the job as it is for 10h, by rule 2.",
        "Not restarting, because rule 3 says to fail.",
    ]


def test_an_observed_job_is_left_alone_until_it_is_enforced(stage):
    stage.start(2)
    job = stage.job(recovery={"mode": "observe"})
    job.until("Running", 1)
    stage.fail(job, 0, KILLED)
    assert job.until("Running", 1, "Only observing")["incidents"][0]["observed"]
    assert stage.sidecar(job, 1).order["kind"] == "run"
    job.edit(recovery={"mode": "enforce"})
    assert causes(job.until("Running", 2)) == [("crashed", "0")]


def test_a_container_that_is_killed_for_memory_is_replaced(stage):
    stage.start(2)
    job = stage.job()
    job.until("Running", 1)
    stage.end_pod("job-1", job.namespace, 137, reason="OOMKilled")
    status = job.until("Running", 2)
    assert (causes(status), status["restarts"]) == ([("out-of-memory", "1")], 1)


def test_status_and_events_say_why_pods_do_not_run(stage):
    stage.start(1)
    job = stage.job(suspend=True, watch={"startTimeout": "1h"})
    job.until("Suspended")
    quota = {"metadata": {"name": "gpus"}, "spec": {"hard": {f"requests.{GPU}": "1"}}}
    stage.api.create("resourcequotas", quota, job.namespace)
    job.edit(suspend=False)
    assert "exceeded quota: gpus" in job.until_event("OverQuota")
    job.delete()

    job = stage.job()
    assert f"Insufficient {GPU}" in job.until_event("Unschedulable")
    job.edit(activeDeadlineSeconds=1, ttlSecondsAfterFinished=0)
    assert "deadline of 1s" in job.until_event("Failed")
    stage.until(lambda: not job.get() and not job.pods(), "the job to expire")

    waiting = {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}
    stage.instead = {
        "initContainerStatuses": [{"name": "rankwarden-install", "state": {"waiting": waiting}}]
    }
    job = stage.job(replicas=1, recovery={"maxRestarts": 0})
    assert "job-0: Back-off pulling image" in job.until_event("CannotPullImage")
    job.edit(watch={"startTimeout": "1s"})
    assert causes(job.until("Failed")) == [("rendezvous", None)]


def test_a_healthy_job_causes_no_writes_and_its_status_does_not_grow_with_it(stage):
    relay = Saboteur(stage.api)
    stage.start(20, server=relay.server_port)
    job = stage.job(replicas=20)
    job.until("Running", 1)
    job.until_event("AttemptStarted")
    sidecar = [stage.sidecar(job, slot) for slot in range(20)][0]
    before, reports = relay.tried, next(sidecar.sequence)
    stage.until(lambda: next(sidecar.sequence) > reports + 100)
    assert before == relay.tried > 20
    assert len(json.dumps(job.status())) < 1000
    relay.shutdown()


def test_a_refused_spare_is_told_of_and_stops_no_restart_and_a_huge_job_is_refused(stage):
    stage.start(2)
    stage.job(replicas=1_000_000).until("Failed", 1, "allows at most 16384 replicas")
    job = stage.job(replicas=1)
    job.until("Running", 1)
    quota = {"metadata": {"name": "pods"}, "spec": {"hard": {"pods": "1"}}}
    stage.api.create("resourcequotas", quota, job.namespace)
    job.edit(spares=1)
    stage.until(lambda: condition(job.status(), "SparesRefused").get("reason") == "OverQuota")
    stage.fail(job, 0, KILLED)
    job.until("Running", 2)

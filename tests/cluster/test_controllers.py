"""Under the real Kueue, JobSet and LeaderWorkerSet. `tests/run controllers` runs these."""

import pytest
from controlled_jobs import job_set, python_pod, submit, trainers, uid, until_training
from controllers import KUEUE, admitted, edit_workload, queue, workloads

from jobs import REAL, Job, Watched, causes, condition
from support.waiting import wait_for

pytestmark = [pytest.mark.controllers, pytest.mark.usefixtures("real_controllers")]
TIME_LIMIT = {f"{KUEUE}max-exec-time-seconds": "15"}


def after_first_attempt(job):
    """The status once the job is suspended or over, or has run again."""

    def settled():
        status = job.status() or {"phase": "", "attempt": 0}
        runs_again = (status["phase"], status["attempt"] > 1) == ("Running", True)
        return (runs_again or status["phase"] in ("Suspended", "Failed", "Succeeded")) and status

    return wait_for(settled, "the first attempt to end")


def test_a_job_whose_workload_is_deactivated_stays_down_until_that_is_undone():
    job = Job("paused")
    submit(job, labels=queue(job.namespace, 2)).until("Running", 1)
    first = uid(job)
    edit_workload(job, active=False)
    status = after_first_attempt(job)
    assert (status["phase"], uid(job)) == ("Suspended", first)
    assert "deactivated" in status["message"]
    wait_for(lambda: not job.pods() and not admitted(job.namespace), "the quota to be free")
    edit_workload(job, active=True)
    job.until("Running", 2)
    assert uid(job) == first

    job.edit(suspend=True)
    wait_for(lambda: not job.pods() and not admitted(job.namespace), "the quota to be free")
    job.edit(suspend=False)
    job.until("Running", 3)
    job.delete()
    wait_for(lambda: not workloads(job) and not admitted(job.namespace), "the Workload to go")


def test_a_job_with_fewer_spares_than_its_workload_is_admitted_again():
    job = Job("fewer")
    submit(job, labels=queue(job.namespace, 2), replicas=1, spares=1).until("Running", 1)
    job.edit(spares=0)
    edit_workload(job, active=False)
    assert after_first_attempt(job)["phase"] == "Suspended"
    edit_workload(job, active=True)
    job.until("Running", 2)
    job.kubectl("delete", "workloads", "--all")
    job.until("Running", 3)
    job.delete()


def test_a_job_that_shrinks_and_grows_keeps_its_workload():
    job, sizes = Job("resized"), {"replicas": 2, "minReplicas": 1, "resize": {"growAfter": "1s"}}
    submit(job, labels=queue(job.namespace, 2), **sizes).until("Running", 1)
    first = uid(job)
    job.edit(resize={"shrinkAfter": "1ms"})
    job.kubectl("delete", "pod", job.holder(0)[0], "--wait=false")
    assert (job.until("Running", 3)["ranks"], uid(job)) == (2, first)
    assert ("AttemptStarted", "Attempt 2 started. Active slots: 1.") in job.events()
    job.delete()


def test_a_job_that_kueue_cannot_admit_says_why():
    job = submit(Job("unknown"), labels={f"{KUEUE}queue-name": "nope"}, replicas=1)
    wait_for(lambda: "LocalQueue nope" in (job.status() or {}).get("message", ""), "the reason")
    job.delete()


@pytest.mark.parametrize("place", ["job", "template"])
def test_a_time_limit_ends_the_job(place):
    job = Job(f"limited-{place}")
    own, on_template = (TIME_LIMIT, {}) if place == "job" else ({}, TIME_LIMIT)
    submit(job, labels=queue(job.namespace, 1) | own, on_template=on_template, replicas=1)
    uid(job)
    assert workloads(job)[0]["spec"].get("maximumExecutionTimeSeconds") == 15
    status = after_first_attempt(job)
    assert status["phase"] == "Suspended" and "maximum execution time" in status["message"]
    assert "delete the Workload" in status["message"]
    job.kubectl("delete", "workloads", "--all")
    job.until("Running", 2)
    job.delete()


def test_a_preempted_job_keeps_its_place_in_the_queue():
    early = Job("early")
    labels = queue(early.namespace, 2)
    submit(early, labels=labels).until("Running", 1)
    first = uid(early)
    late = submit(Job.beside(early, "late"), labels=labels)
    uid(late)
    urgent = Job.beside(early, "urgent")
    submit(urgent, "--steps=100", labels=labels | {f"{KUEUE}priority-class": "high"})
    urgent.until("Succeeded", 1)
    runs = lambda: [it.name for it in (early, late) if it.status()["phase"] == "Running"]
    assert (wait_for(runs, "the next admission"), uid(early)) == (["early"], first)
    assert condition(workloads(urgent)[0]["status"], "Finished")["status"] == "True"
    assert " loss " in early.log("urgent-0")
    (incident,) = early.status()["incidents"]
    assert (incident["cause"], incident.get("culpritRanks")) == ("preempted", None)
    assert "Kueue" in incident["summary"]
    early.kubectl("delete", "nccljobs", "--all")


def test_a_job_set_that_fails_by_itself_was_not_preempted(tmp_path):
    waits = "until [ -e /orders/fail ]; do sleep 0.2; done; exit 3"
    container = {"name": "it", "image": "busybox:test", "command": ["sh", "-c", waits]}
    container["volumeMounts"] = [{"name": "orders", "mountPath": "/orders"}]
    volumes = [{"name": "orders", "hostPath": {"path": str(tmp_path)}}]
    pod = {"spec": {"restartPolicy": "Never", "containers": [container], "volumes": volumes}}
    driver = {"name": "driver", "template": {"spec": {"backoffLimit": 0, "template": pod}}}
    job = job_set("own", tmp_path, "observe", jobs=[driver], failurePolicy={"maxRestarts": 1})
    (tmp_path / "fail").touch()
    status = wait_for(lambda: (it := job.status())["phase"] == "Failed" and it, "the failure")
    assert causes(status) == [] and "own-driver-0" in status["message"]


def test_a_job_set_whose_job_meets_its_deadline_was_not_preempted(tmp_path):
    job = job_set("timed", tmp_path, "observe")
    REAL.patch("jobs", "timed-w-0", {"spec": {"activeDeadlineSeconds": 1}}, job.namespace)
    status = job.until("Failed")
    assert causes(status) == [] and "deadline" in status["message"]
    assert "Waiting" not in condition(status, "Watching")["message"]


def test_a_hung_job_set_uses_its_own_restarts_and_is_then_failed(tmp_path):
    rules = [{"action": "FailJobSet", "onJobFailureMessagePatterns": ["exit code 42"]}]
    job = job_set("hung", tmp_path, "enforce", failurePolicy={"maxRestarts": 1, "rules": rules})
    (tmp_path / "1").write_text("sleep")
    assert "(restart 1 of 1 " in job.until_incident(1)["decision"]
    until_training(job, 2)
    (tmp_path / "0").write_text("sleep")
    assert job.until_incident(2)["action"] == "fail"
    assert causes(job.until("Failed")) == [("absent", "0"), ("absent", "1")]
    assert not trainers(job)


def test_a_job_set_that_cannot_restart_is_failed_when_it_hangs(tmp_path):
    job = job_set("once", tmp_path, "enforce")
    (tmp_path / "1").write_text("sleep")
    assert not job.until_incident(1).get("observed")
    job.until("Failed", 1)
    assert not trainers(job)


def test_a_drain_names_no_culprit(tmp_path):
    job = job_set("drained", tmp_path, "observe", failurePolicy={"maxRestarts": 1})
    name = min(trainers(job))
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    REAL.call("POST", "pods", f"{name}/eviction", job.namespace, eviction)
    incident = job.until_incident(1)
    assert (incident["cause"], incident.get("culpritRanks")) == ("preempted", None)
    assert "drain" in incident["summary"]
    job.kubectl("delete", "jobsets", "--all", "--wait=false")


def test_a_job_set_that_kueue_preempts_says_so(tmp_path):
    job = job_set("low", tmp_path, "observe", lambda namespace: queue(namespace, 2))
    labels = {f"{KUEUE}queue-name": "q", f"{KUEUE}priority-class": "high"}
    urgent = submit(Job.beside(job, "urgent"), labels=labels)
    urgent.until("Running", 1)
    status = wait_for(lambda: (it := job.status())["phase"] != "Running" and it)
    assert (causes(status), status["phase"]) == ([], "Suspended")
    job.until("Suspended", message="by Kueue: Preempted")
    job.kubectl("delete", "nccljob", "urgent")
    job.until("Running", 2)
    job.kubectl("delete", "jobsets", "--all", "--wait=false")


def test_a_leader_worker_set_is_observed_and_then_recovered(tmp_path):
    job = Watched("serve-leaderworkerset-0", "serve", "privileged")
    template = python_pod(tmp_path, "observe", "$LWS_WORKER_INDEX", "$LWS_LEADER_ADDRESS")
    template["metadata"]["annotations"]["rankwarden.dev/workload"] = "training"
    spec = {"replicas": 1, "leaderWorkerTemplate": {"size": 2, "workerTemplate": template}}
    head = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    until_training(job.apply(head | {"metadata": {"name": "serve"}, "spec": spec}), 1)
    pods = job.uids()
    (tmp_path / "1").write_text("sleep")
    assert job.until_incident(1)["observed"] and job.uids() == pods
    job.relabel("enforce")
    until_training(job, 2)
    assert causes(job.status()) == [("absent", "1")]
    assert not set(job.uids().values()) & set(pods.values())
    job.kubectl("delete", "leaderworkersets", "--all", "--wait=false")

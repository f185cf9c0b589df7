"""Owners whose controllers are not here. Their objects and pods are shaped as those make them."""

import pytest
from kinds import define, resource

from api import TAINT
from jobs import Watched, causes, condition
from operators import NAMESPACE
from stage import ECC, FINISHED, GPU, KILLED
from support.paths import ROOT
from support.waiting import wait_for

POD, JOB = "v1/Pod", "batch/v1/Job"
JOB_SET = "jobset.x-k8s.io/v1alpha2/JobSet"
TRAIN_JOB = "trainer.kubeflow.org/v1alpha1/TrainJob"
PYTORCH_JOB = "kubeflow.org/v1/PyTorchJob"
LEADER_WORKER_SET = "leaderworkerset.x-k8s.io/v1/LeaderWorkerSet"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
HOOKS = "mutatingwebhookconfigurations"


@pytest.fixture
def hooked(stage):
    """The stage, with the webhook led to its operator."""

    def lead_to(port, **service):
        stage.api.patch("services", "rankwarden", {"spec": service}, NAMESPACE)
        (hook,) = stage.api.get(HOOKS, "rankwarden")["webhooks"]
        hook["clientConfig"]["service"]["port"] = port
        stage.api.patch(HOOKS, "rankwarden", {"webhooks": [hook]})

    stage.start(4, quarantine={"maxNodes": 2})
    wait_for(lambda: "serving on port" in stage.operator.log)
    lead_to(stage.operator.port, type="ExternalName", externalName="localhost")
    probe = {"metadata": {"name": "probe"} | template()["metadata"], "spec": template()["spec"]}
    wait_for(lambda: stage.api.get("serviceaccounts", "default", "default"))
    made = lambda: stage.api.call("POST", "pods", "", "default", probe, "dryRun=All")
    wait_for(lambda: "initContainers" in made()["spec"], "the webhook")
    yield stage
    lead_to(443, type="ClusterIP", externalName=None)


def template(labels=(), container="trainer", restart="Never", mode="enforce"):
    trainer = {"name": container, "image": "trainer:1", "resources": {"limits": {GPU: "1"}}}
    return {
        "metadata": {"labels": {"rankwarden.dev/watch": mode, **dict(labels)}},
        "spec": {"restartPolicy": restart, "containers": [trainer]},
    }


def make(job, kind, name, owner=None, **body):
    define(job.api, kind)
    metadata = body.pop("metadata", {}) | {"name": name, "ownerReferences": owner and [owner]}
    head = dict(zip(["apiVersion", "kind"], kind.rsplit("/", 1), strict=True))
    made = job.api.create(resource(kind), head | {"metadata": metadata} | body, job.namespace)
    return head | {"name": name, "uid": made["metadata"]["uid"], "controller": True}


def train(stage, job, labels="", size=2):
    """Starts a rank in each pod, and returns the pods and their agents."""

    def agents():
        pods = [it for it in job.pods(labels).values() if it["status"]["phase"] == "Running"]
        found = [(it["metadata"]["name"], stage.sidecars.get(it["metadata"]["uid"])) for it in pods]
        return len(found) == size and all(agent and not agent.rank for _, agent in found) and found

    pods = stage.until(agents, "the pods")
    for rank, (_, agent) in enumerate(pods):
        agent.sit(rank, size)
    stage.until(lambda: all(agent.rank for _, agent in pods), "the attempt")
    return zip(*pods, strict=True)


def job_set(job, owner, **spec):
    owner = make(job, JOB_SET, "set", owner, spec=spec)
    labels = {"jobset-name": "set", "replicatedjob-name": "node", "restart-attempt": "0"}
    labels = {f"jobset.sigs.k8s.io/{name}": value for name, value in labels.items()}
    spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
    make(job, JOB, "set-node-0", owner, spec=spec | {"template": template(labels, "node")})


def test_a_train_job_has_its_job_failed_for_its_job_set_and_the_bad_node_quarantined(hooked):
    job = Watched("set-jobset", "set", "privileged", api=hooked.api, wait=hooked.until)
    job_set(job, make(job, TRAIN_JOB, "set"), failurePolicy={"maxRestarts": 3})
    names, agents = train(hooked, job)
    assert job.get()["spec"]["owner"]["kind"] == "TrainJob"
    job.until_condition("Enforcing", "Enforcing")
    node = job.pods()[names[1]]["spec"]["nodeName"]
    agents[1].end(ECC)
    conditions = lambda: job.api.get("jobs", "set-node-0", job.namespace)["status"]
    hooked.until(lambda: condition(conditions(), "Failed"), "the Job to fail")
    assert (causes(job.status()), job.api.taints(node)) == ([("gpu-fault", "1")], [TAINT])
    assert job.api.get("nodequarantines", node)["spec"]["incident"]["job"].endswith("/set-jobset")
    assert "uncorrectable ECC" in job.until_event("Incident")
    assert "RanksOverlap" not in dict(job.events())
    events = job.api.list("events", job.namespace).values()
    assert {it["involvedObject"]["kind"] for it in events if it["reason"] == "Incident"} == {
        "TrainJob"
    }


def test_a_job_set_that_would_not_restart_and_bare_pods_are_left_to_fail(hooked):
    options = {"api": hooked.api, "wait": hooked.until}
    in_set, bare = (
        Watched("set-jobset", "set", "privileged", **options),
        Watched("run-group", "run-group", "privileged", **options),
    )
    job_set(in_set, None)
    for name in "ab":
        make(bare, POD, name, **template({"rankwarden.dev/group": "run"}))
    for job, why in [(in_set, "failurePolicy of JobSet set"), (bare, "would recreate the pod a")]:
        _, agents = train(hooked, job)
        assert why in job.until_event("NoRestart")
        agents[0].end(ECC)
        assert job.until_incident(1)["observed"]
        assert not any("activeDeadlineSeconds" in it["spec"] for it in job.pods().values())
    failed = {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}
    hooked.api.patch(resource(JOB_SET), "set", failed, in_set.namespace)
    for name in in_set.pods():
        hooked.end_pod(name, in_set.namespace, 1)
    hooked.until(lambda: in_set.status()["phase"] == "Failed", "the owner's failure to show")
    assert in_set.status()["incidents"][0]["observed"] and hooked.api.list("nodequarantines") == {}


def test_a_job_that_is_suspended_has_had_no_incident(hooked):
    job = Watched("it-job", "it", "privileged", api=hooked.api, wait=hooked.until)
    make(job, JOB, "it", spec={"completions": 2, "parallelism": 2, "template": template()})
    train(hooked, job)
    job.api.patch("jobs", "it", {"spec": {"suspend": True}}, job.namespace)
    assert causes(job.until("Suspended", 1, "is suspended")) == []


def test_a_job_that_its_job_set_deletes_was_not_preempted(hooked):
    """The JobSet restarts for another of its Jobs, and says nothing of that."""
    job = Watched("set-jobset", "set", "privileged", api=hooked.api, wait=hooked.until)
    job_set(job, None, failurePolicy={"maxRestarts": 3})
    train(hooked, job)
    job.api.delete("jobs", "set-node-0", job.namespace, "propagationPolicy=Foreground")
    assert causes(job.until("Starting", 1)) == []


def test_an_exact_quota_holds_the_job_and_what_would_be_refused_runs_unwatched(hooked):
    options = {"api": hooked.api, "wait": hooked.until}
    job = Watched("it-job", "it", "privileged", **options)
    hard = {"requests.cpu": "1", "requests.memory": "2Gi", "limits.memory": "2Gi"}
    make(job, "v1/ResourceQuota", "exact", spec={"hard": hard})
    usual = {"type": "Container", "default": {"cpu": "1", "memory": "1Gi"}}
    make(job, "v1/LimitRange", "it", spec={"limits": [usual | {"defaultRequest": {"cpu": "500m"}}]})
    wait_for(lambda: job.api.get("resourcequotas", "exact", job.namespace)["status"].get("used"))
    make(job, JOB, "it", spec={"completions": 2, "parallelism": 2, "template": template()})
    names, _ = train(hooked, job)
    annotations = job.pods()[names[0]]["metadata"]["annotations"]
    assert "rankwarden-files" in annotations[SAFE_TO_EVICT].split(",")

    job = Watched("run-group", "run-group", "privileged", **options)
    limits = [usual | {"min": {"cpu": "100m"}}, {"type": "Pod", "max": {"cpu": "1"}}]
    make(job, "v1/LimitRange", "it", spec={"limits": limits})
    make(job, POD, "a", **template({"rankwarden.dev/group": "run"}))
    assert "initContainers" not in job.pods()["a"]["spec"]
    assert "maximum cpu usage per Pod" in job.until_event("NoAgent")


def test_a_job_whose_agents_are_too_old_says_so_and_ends_with_its_ranks(hooked):
    job = Watched("it-job", "it", "privileged", api=hooked.api, wait=hooked.until)
    make(job, JOB, "it", spec={"completions": 2, "parallelism": 2, "template": template()})
    _, agents = train(hooked, job)
    for agent in agents:
        agent.version = 1
    assert "recreate the job's pods" in job.until_event("AgentVersionMismatch")
    assert job.status()["phase"] == "Running"
    for agent in agents:
        agent.end(FINISHED)
    assert causes(job.until("Succeeded", 1)) == []


def test_a_pytorch_job_has_its_pods_failed_even_if_the_operator_dies_meanwhile(hooked):
    job = Watched("torch-pytorchjob", "torch", "privileged", api=hooked.api, wait=hooked.until)
    owner = make(job, PYTORCH_JOB, "torch")
    for role in ["master", "worker"]:
        labels = {"job-name": "torch", "replica-type": role, "replica-index": "0"}
        labels = {f"training.kubeflow.org/{name}": value for name, value in labels.items()}
        make(job, POD, f"torch-{role}-0", owner, **template(labels, "pytorch", "OnFailure"))
    _, agents = train(hooked, job)
    # The agents are slow to save, so the decision is stored and not yet carried out.
    for agent in agents:
        agent.report = lambda report=agent.report: report() | {"saved_bundle": {}}
    agents[1].end(KILLED)
    job.until("Stopping", 1)
    hooked.operator.kill()
    hooked.operator.start()
    for agent in agents:
        del agent.report
    job.until("Starting", 1)
    assert [it["status"]["phase"] for it in job.pods().values()] == ["Failed"] * 2
    assert (causes(job.status()), job.status()["restarts"]) == ([("crashed", "1")], 1)


def test_each_group_of_a_leader_worker_set_is_a_job_of_its_own(hooked):
    job = Watched("llm-leaderworkerset-1", "llm", "privileged", api=hooked.api, wait=hooked.until)
    owner, prefix = make(job, LEADER_WORKER_SET, "llm"), "leaderworkerset.sigs.k8s.io"
    for group in "01":
        labels = {f"{prefix}/name": "llm", f"{prefix}/group-index": group}
        spec = {
            "replicas": 2,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": labels},
        }
        make(
            job,
            "apps/v1/StatefulSet",
            f"llm-{group}",
            owner,
            spec=spec | {"template": template(labels, restart="Always")},
        )
        train(hooked, job, f"{prefix}/group-index={group}")
    before = job.uids()
    job.api.patch(
        "watchedjobs",
        job.name,
        {"metadata": {"annotations": {"rankwarden.dev/restart": "1"}}},
        job.namespace,
    )
    job.until("Starting", 1)
    train(hooked, job, f"{prefix}/group-index=1")
    assert [before[name] == uid for name, uid in job.uids().items()] == [True, True, False, False]
    assert (job.status()["attempt"], job.status()["restarts"], causes(job.status())) == (2, 0, [])


def test_an_mpi_job_gets_new_workers_and_a_new_launcher_though_that_holds_no_rank(hooked):
    job = Watched("mpi-mpijob", "mpi", "privileged", api=hooked.api, wait=hooked.until)
    kind, prefix = "kubeflow.org/v2beta1/MPIJob", "training.kubeflow.org"

    def of_role(role, **options):
        labels = {"operator-name": "mpi-operator", "job-name": "mpi", "job-role": role}
        return template({f"{prefix}/{name}": value for name, value in labels.items()}, **options)

    def start_workers():
        for index in range(2):
            make(job, POD, f"mpi-worker-{index}", owner, **of_role("worker"))
        return train(hooked, job, f"{prefix}/job-role=worker")

    launcher = {"template": of_role("launcher", restart="OnFailure")}
    owner = make(job, kind, "mpi", spec={"mpiReplicaSpecs": {"Launcher": launcher}})
    make(job, JOB, "mpi-launcher", owner, spec=launcher)
    _, agents = start_workers()
    job.until_condition("Enforcing", "Enforcing")
    (first,) = hooked.until(lambda: job.pods(f"{prefix}/job-role=launcher"))
    agents[1].end(KILLED)
    assert causes(job.until("Starting", 1)) == [("crashed", "1")]
    assert job.pods()[first]["status"]["phase"] == "Failed"
    assert not job.pods(f"{prefix}/job-role=worker")
    start_workers()
    assert (job.until("Running", 2)["ranks"], job.get()["spec"]["owner"]["kind"]) == (2, "MPIJob")

    suspend = {"spec": {"runPolicy": {"suspend": True}}}
    job.api.patch(resource(kind), "mpi", suspend, job.namespace)
    for name in job.pods(f"{prefix}/job-role=worker"):
        job.api.delete("pods", name, job.namespace)
    assert causes(job.until("Suspended", 2)) == [("crashed", "1")]


def test_a_ray_job_keeps_its_head_gets_new_workers_and_ends_as_it_says(hooked):
    job = Watched("ray-x7k2p-raycluster", "ray", "privileged", api=hooked.api, wait=hooked.until)
    kind, status = "ray.io/v1/RayJob", {"jobDeploymentStatus": "Running"}
    owner = make(job, kind, "ray", spec={"backoffLimit": 1}, status=status)
    cluster = make(job, "ray.io/v1/RayCluster", "ray-x7k2p", owner)

    def start(node_type, *names):
        labels = {"ray.io/cluster": "ray-x7k2p", "ray.io/node-type": node_type}
        for name in names:
            make(job, POD, name, cluster, **template(labels, "ray", "Always"))

    start("head", "head")
    start("worker", "a", "b")
    _, agents = train(hooked, job, "ray.io/node-type=worker")
    job.until_condition("Enforcing", "Enforcing")
    assert job.get()["spec"]["owner"] == {it: owner[it] for it in ["apiVersion", "kind", "name"]}
    head = job.uids()["head"]
    agents[0].end(KILLED)
    assert causes(job.until("Starting", 1)) == [("crashed", "0")]
    assert (
        job.uids() == {"head": head} and "activeDeadlineSeconds" not in job.pods()["head"]["spec"]
    )
    assert "rank 0" in job.until_event("Incident").lower()
    start("worker", "c", "d")
    train(hooked, job, "ray.io/node-type=worker")
    job.until("Running", 2)

    status = {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}
    job.api.patch(resource(kind), "ray", {"status": status}, job.namespace)
    for name in job.pods():
        job.api.delete("pods", name, job.namespace)
    assert causes(job.until("Succeeded", 2)) == [("crashed", "0")]


def test_a_volcano_job_has_its_pods_failed_only_once_its_policy_would_restart_it(hooked):
    job = Watched("vc-job", "vc", "privileged", api=hooked.api, wait=hooked.until)
    kind = "batch.volcano.sh/v1alpha1/Job"
    owner = make(job, kind, "vc", spec={"maxRetry": 3}, status={"state": {"phase": "Running"}})
    labels = {"volcano.sh/job-name": "vc", "volcano.sh/task-spec": "worker"}
    for index in range(2):
        make(job, POD, f"vc-worker-{index}", owner, **template(labels))
    _, agents = train(hooked, job)
    assert "PodFailed in the task worker" in job.until_event("NoRestart")

    policies = [{"event": "PodFailed", "action": "RestartJob"}]
    job.api.patch(resource(kind), "vc", {"spec": {"policies": policies}}, job.namespace)
    # A change of a pod has its owner read at once.
    job.kubectl("annotate", "pods", "--all", "touched=yes")
    job.until_condition("Enforcing", "Enforcing")
    agents[1].end(KILLED)
    assert causes(job.until("Starting", 1)) == [("crashed", "1")]
    assert [it["status"]["phase"] for it in job.pods().values()] == ["Failed"] * 2

    job.api.patch(resource(kind), "vc", {"status": {"state": {"phase": "Failed"}}}, job.namespace)
    for name in job.pods():
        job.api.delete("pods", name, job.namespace)
    job.until("Failed", 1)


def test_without_the_operator_a_pod_runs_unwatched_and_later_that_is_said(hooked):
    job = Watched("alone-pod", "alone", "privileged", api=hooked.api, wait=hooked.until)
    hooked.operator.kill()
    make(job, POD, "alone", **template())
    assert "initContainers" not in job.pods()["alone"]["spec"]
    hooked.operator.start()
    assert "Pod alone has no agent" in job.until_event("NoAgent")


def test_one_value_turns_all_injection_off(control_plane):
    render = ["helm", "template", ROOT / "charts/rankwarden"]
    assert "MutatingWebhookConfiguration" in control_plane.run(*render)
    assert "MutatingWebhookConfiguration" not in control_plane.run(
        *render, "--set=attach.enabled=false"
    )

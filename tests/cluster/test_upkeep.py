"""Uninstalling and upgrading, with Helm's hooks on real nodes."""

import json
import tarfile

import pytest

from api import objects
from jobs import FOREVER, REAL, Job, demo, example, kill_rank, kubectl, leader, trainer, with_python
from operators import NAMESPACE, RELEASED, analyze, install, marked, quarantine
from support.paths import ROOT
from support.waiting import wait_for
from users import JOBS, READ, User, rule

pytestmark = [pytest.mark.xdist_group("alone"), pytest.mark.usefixtures("reinstalled")]
THEIRS = {"key": "example.com/theirs", "value": "kept", "effect": "PreferNoSchedule"}
RELEASE = ["rankwarden", "--namespace", NAMESPACE]
OPERATOR = "app.kubernetes.io/name=rankwarden"


def operator_pods():
    return {it["metadata"]["uid"] for it in REAL.list("pods", NAMESPACE, OPERATOR).values()}


def leftovers():
    kinds = "all,secrets,serviceaccounts,leases,poddisruptionbudgets,roles,rolebindings"
    kinds += ",clusterroles,clusterrolebindings,mutatingwebhookconfigurations,nodequarantines"
    names = kubectl("get", kinds, "--namespace", NAMESPACE, "-o=name").split()
    return [it for it in names if it.startswith(("pod/", "nodequarantine")) or "rankwarden" in it]


@pytest.fixture(scope="module")
def reinstalled(alone, values, request):
    """Also after a failure, the tests that follow find the chart."""
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures or not REAL.get("services", "rankwarden", NAMESPACE):
        install(REAL, values, "--wait")


def test_bundles_in_an_empty_dir_outlive_every_replica(tmp_path):
    def bundle(name):
        user("why", job.name, f"--bundle={name}")
        with tarfile.open(user.folder / name) as archive:
            return {it.name: archive.extractfile(it).read() for it in archive if it.isfile()}

    job = Job.of(demo("moved", *FOREVER, replicas=1, ranksPerPod=2))
    job.until("Running", 1)
    job.trains_on(1)
    kill_rank("moved-0", 1)
    job.until("Running", 2)
    user = User(REAL, tmp_path, "reader", job.namespace, rule([*JOBS, "incidents"], *READ))
    before, earlier = bundle("before.tar.gz"), operator_pods()
    assert any(it.endswith("output.log") for it in before)

    install(REAL, {"podAnnotations": {"moved": "yes"}}, "--reuse-values", "--wait")
    wait_for(lambda: not earlier & operator_pods(), "the upgrade to replace both replicas")
    # No replica is ready then, until the new ones have started.
    kubectl("delete", "pods", "--namespace", NAMESPACE, "--selector", OPERATOR)
    kubectl("rollout", "status", "--namespace", NAMESPACE, "deployment/rankwarden")
    assert bundle("after.tar.gz") == before
    job.delete()


def test_an_uninstall_leaves_users_jobs_and_nothing_else():
    resource = demo("stays", *FOREVER, replicas=1, ranksPerPod=2)
    trainer(resource)["resources"] = {"limits": {"nvidia.com/gpu": "1"}}
    job = Job.of(resource)
    job.until("Running", 1)
    uids, (_, node) = job.uids(), job.holder(0)
    REAL.patch("nodes", node, {"spec": {"taints": [THEIRS]}})
    # Its probe waits for the GPU that the job holds.
    quarantine(REAL, node, "automatic")
    wait_for(lambda: REAL.list("pods", NAMESPACE, "rankwarden.dev/probe"), "the probe")

    REAL.run("helm", "uninstall", *RELEASE)
    assert marked(REAL) == []
    assert REAL.get("nodes", node)["spec"]["taints"] == [THEIRS]
    wait_for(lambda: not leftovers(), "the release's objects and the probe to go")
    job.trains_on(1)
    assert job.uids() == uids
    # With no operator, a finalizer would hold this up.
    job.delete()
    assert not job.get()
    REAL.patch("nodes", node, {"spec": {"taints": None}})


def restore_released_resources(namespace):
    """Stores what the operator of a820da4 left behind, and returns the specs and statuses."""
    statuses = {}
    for it in json.loads((ROOT / "tests/data/released/resources.json").read_text()):
        kind, name = it["kind"].lower() + "s", it["metadata"]["name"]
        scope = None if kind == "nodequarantines" else namespace
        REAL.create(kind, it, scope)
        REAL.patch(kind, f"{name}/status", {"status": it["status"]}, scope)
        statuses[kind, name, scope] = it["spec"], it["status"]
    return statuses


@pytest.fixture
def default_class(values, tmp_path):
    """A default StorageClass, with a volume for each replica."""
    is_default = {"storageclass.kubernetes.io/is-default-class": "true"}
    metadata = {"name": "usual", "annotations": is_default}
    REAL.create("storageclasses", {"metadata": metadata, "provisioner": "example.com/none"})
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o777)
        spec = {"capacity": {"storage": "4Gi"}, "accessModes": ["ReadWriteOnce"]}
        spec |= {"storageClassName": "usual", "hostPath": {"path": str(tmp_path / name)}}
        REAL.create("persistentvolumes", {"metadata": {"name": name}, "spec": spec})
    yield
    REAL.delete("storageclasses", "usual")
    install(REAL, values | {"evidence": {"persistent": False}}, "--wait")


def test_an_upgrade_from_the_released_chart_keeps_resources_and_then_evidence(
    values, default_class, tmp_path
):
    def crds(*source):
        items = objects(kubectl(*source, "-f", ROOT / "crds", "-o=json"))
        return {it["metadata"]["name"]: it["spec"]["versions"] for it in items}

    REAL.run("helm", "uninstall", *RELEASE, "--no-hooks", "--ignore-not-found")
    # Deleting the older CRDs as well would stall the garbage collector for the tests that follow.
    kubectl("delete", "crd", "watchedjobs.rankwarden.dev")
    with tarfile.open(RELEASED) as chart:
        old = chart.extractfile("rankwarden/crds/nccljobs.yaml").read().decode()
    kubectl("apply", "--server-side", "--field-manager=helm", "-f", "-", input=old)
    kubectl("delete", "crd", "incidents.rankwarden.dev")
    install(REAL, values | {"replicas": 0}, chart=RELEASED)
    job = Job.of(demo("older", suspend=True))
    stored = restore_released_resources(job.namespace)
    before, current = crds("get", "--ignore-not-found"), crds("create", "--dry-run=client")
    assert before["nccljobs.rankwarden.dev"] != current["nccljobs.rankwarden.dev"]

    install(REAL, {"replicas": 2}, "--reuse-values", "--wait")
    assert crds("get") == current
    assert json.loads(REAL.run("helm", "get", "values", *RELEASE, "-o=json")) == values | {
        "replicas": 2
    }
    assert not [it for it in leftovers() if "upgrade-crds" in it and not it.startswith("pod/")]
    job.until("Suspended")
    job.delete()
    user = User(REAL, tmp_path, "user", job.namespace, rule([*JOBS, "incidents"], *READ))
    for (kind, name, scope), (spec, status) in stored.items():
        now = REAL.get(kind, name, scope)
        assert (now["spec"], now["status"].get("incidents")) == (spec, status.get("incidents"))
        if scope:
            assert user.json("why", name, "--json")["summary"] == status["incidents"][0]["summary"]
        REAL.delete(kind, name, scope)

    resource, script = example("pytorch.yaml")
    resource["spec"] |= {"replicas": 1, "ranksPerPod": 1, "ttlSecondsAfterFinished": 0}
    resource["spec"] |= {"recovery": {"maxRestarts": 0}}
    code = "def load_batch():\n    raise KeyError('label')\nload_batch()"
    trainer(resource).update(command=["python", "-c", code], args=[])
    name = resource["metadata"]["name"]
    brief = Job(name, "privileged")
    brief.apply(script, with_python(resource))
    user = User(REAL, tmp_path, "owner", brief.namespace, rule([*JOBS, "incidents"], *READ))
    wait_for(lambda: not brief.get(), "the job's TTL")

    earlier = operator_pods()
    install(REAL, {"podAnnotations": {"upgraded": "yes"}}, "--reuse-values", "--wait")
    kubectl("rollout", "status", "--namespace", NAMESPACE, "statefulset/rankwarden")
    assert not earlier & operator_pods()
    kubectl("delete", "pod", "--namespace", NAMESPACE, wait_for(leader, "a leader"))
    kubectl("rollout", "status", "--namespace", NAMESPACE, "statefulset/rankwarden")
    words = user("why", name, "--bundle=kept.tar.gz").stdout
    assert words.startswith("crashed: Rank 0 ") and "load_batch" in words and "Deleted" in words
    data = user.json("why", name, "--json")
    assert "load_batch" in data["stack"][0] and data["error_lines"][-1] == "KeyError: 'label'"
    with tarfile.open(user.folder / "kept.tar.gz") as bundle:
        assert any(it.endswith("output.log") for it in bundle.getnames())
    assert analyze(user.folder / "kept.tar.gz")["summary"] == data["summary"]

"""Uninstalling and upgrading, with Helm's hooks on real nodes."""

import json
import tarfile

import pytest

from api import objects
from jobs import FOREVER, REAL, Job, demo, kubectl, trainer
from operators import NAMESPACE, RELEASED, install, marked, quarantine
from support.paths import ROOT
from support.waiting import wait_for

pytestmark = [pytest.mark.xdist_group("alone"), pytest.mark.usefixtures("reinstalled")]
THEIRS = {"key": "example.com/theirs", "value": "kept", "effect": "PreferNoSchedule"}
RELEASE = ["rankwarden", "--namespace", NAMESPACE]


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


def test_an_upgrade_from_the_released_chart_brings_the_crds(values):
    def crds(*source):
        items = objects(kubectl(*source, "-f", ROOT / "crds", "-o=json"))
        return {it["metadata"]["name"]: it["spec"]["versions"] for it in items}

    REAL.run("helm", "uninstall", *RELEASE, "--no-hooks", "--ignore-not-found")
    # Deleting the older CRDs as well would stall the garbage collector for the tests that follow.
    kubectl("delete", "crd", "watchedjobs.rankwarden.dev")
    with tarfile.open(RELEASED) as chart:
        old = chart.extractfile("rankwarden/crds/nccljobs.yaml").read().decode()
    kubectl("apply", "--server-side", "--field-manager=helm", "-f", "-", input=old)
    install(REAL, values, chart=RELEASED)
    job = Job.of(demo("older", suspend=True))
    before, current = crds("get", "--ignore-not-found"), crds("create", "--dry-run=client")
    assert before["nccljobs.rankwarden.dev"] != current["nccljobs.rankwarden.dev"]

    install(REAL, {}, "--reuse-values", "--wait")
    assert crds("get") == current
    assert json.loads(REAL.run("helm", "get", "values", *RELEASE, "-o=json")) == values
    assert not [it for it in leftovers() if "upgrade-crds" in it and not it.startswith("pod/")]
    job.until("Suspended")
    job.delete()

"""`kubectl rankwarden` on statuses that a test writes, on staged nodes, and on an object store."""

import json
import os
import subprocess
import tarfile

import pytest

from api import TAINT, node_quarantine
from jobs import Job, demo
from operators import NAMESPACE, analyze
from stage import exited
from store import Store
from support.waiting import PATIENCE, wait_for
from users import JOBS, READ, User, rule

pytestmark = pytest.mark.xdist_group("stage")

HOSTILE = "Rank 3 said \x1b[2J\n<script>alert(1)</script>"
THEN = "2026-01-01T00:00:00Z"
NOT_ENFORCED = "Its owner does not replace pods."


def incident(number, cause, summary):
    verdict = {"cause": cause, "action": "restart", "summary": summary, "culpritRanks": "3"}
    times = {"detectedAt": THEN, "actedAt": THEN}
    return verdict | times | {"number": number, "attempt": number, "decision": "Restarting."}


@pytest.fixture(scope="class")
def team(control_plane):
    """A namespace with jobs of both kinds, and no operator."""
    api, job = control_plane, Job.of(demo("train"), api=control_plane)
    groups = {"Job": "batch", "StatefulSet": "apps", "LeaderWorkerSet": "leaderworkerset.x-k8s.io"}
    owner = lambda kind, name: {
        "owner": {"apiVersion": f"{groups[kind]}/v1", "kind": kind, "name": name}
    }
    specs = {
        "a": owner("Job", "train"),
        "b": owner("StatefulSet", "tune"),
        "c0": owner("LeaderWorkerSet", "serve") | {"group": "0"},
        "c1": owner("LeaderWorkerSet", "serve") | {"group": "1"},
        "d": {"group": "sweep"},
        "e": owner("Job", "t$(reboot)"),
    }
    objects = [
        {"apiVersion": "rankwarden.dev/v1alpha1", "kind": "WatchedJob", "spec": spec}
        | {"metadata": {"name": name, "labels": {"letter": name[0]}}}
        for name, spec in specs.items()
    ]
    job.apply(*objects)
    incidents = [incident(2, "crashed", HOSTILE), incident(1, "absent", "Rank 3 is late.")]
    for name, holds, more in [("a", "False", {"incidents": incidents}), ("b", "True", {})]:
        enforcing = {"type": "Enforcing", "status": holds, "reason": "Test"}
        status = {"phase": "Running", "attempt": 3, "ranks": 8, "restarts": 0, "message": HOSTILE}
        status |= more | {"evidenceKey": f"{NAMESPACE}/rankwarden/00"}
        status["conditions"] = [enforcing | {"message": NOT_ENFORCED, "lastTransitionTime": THEN}]
        patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": status})]
        job.kubectl("patch", "watchedjob", name, *patch)
    yield job
    job.kubectl("delete", "watchedjobs", "--all", "--wait=false")
    api.delete("nccljobs", "train", job.namespace)


@pytest.fixture(scope="class")
def member(team, tmp_path_factory):
    folder = tmp_path_factory.mktemp("users")
    return User(team.api, folder, "member", team.namespace, rule(JOBS, *READ, "patch"))


class TestWithoutAnOperator:
    def test_jobs_are_found_by_their_owners_and_listed_as_kubectl_would(self, team, member):
        for target, name in [("job/train", "a"), ("sts/tune", "b"), ("tune", "b"), ("sweep", "d")]:
            assert member.json("why", target, "--json")["job"]["name"] == name
        assert "nccljob/train, watchedjob/a (job/train)" in member.refused("why", "train")
        assert "c1 (leaderworkerset/serve, group 1)" in member.refused("restart", "lws/serve")
        assert f"no job job/tune in the namespace {team.namespace}" in member.refused(
            "why", "job/tune"
        )
        assert "there is no job nccljob/x in" in member.refused("why", "nccljob/x")
        assert "Usage: kubectl rankwarden why" in member("why", code=2).stderr

        assert [row[:-1] for row in member.table("train")] == [
            ["nccljob/train", "<none>", "Pending", "<none>", "<none>", "<none>", "<none>"],
            ["watchedjob/a", "job/train", "Running", "8", "3", "crashed", "3"],
        ]
        names = member("status", "-l", "letter=c", "-o", "name").stdout
        assert names == team.kubectl("get", "watchedjobs", "-l", "letter=c", "-o", "name") != ""
        own = json.loads(team.kubectl("get", "watchedjob/b", "-o=json"))
        assert member.json("status", "tune", "-o=json") == own
        yaml = member("status", "-o=yaml").stdout
        read = team.kubectl("create", "--dry-run=client", "-o=name", "-f", "-", input=yaml)
        assert len(read.split()) == 7
        assert "No jobs found" in member("status", "-l", "letter=z").stderr
        assert member.run("rankwarden", "status").stdout.startswith("NAME  ")

        reader, writer = os.pipe()
        os.close(reader)
        cut = member.start("rankwarden", "status", "-w", stdout=writer, stderr=subprocess.PIPE)
        os.close(writer)
        assert (cut.communicate(timeout=PATIENCE)[1], cut.returncode) == (b"", 0)

    def test_the_callers_rights_and_kubeconfig_decide_what_is_seen(self, team, member, tmp_path):
        assert "at the cluster scope" in member.refused("status", "-A")
        assert 'in the namespace "kube-system"' in member.refused("--context=arn:other", "status")
        assert member("-n", team.namespace, "status", "--context", "arn:other").stdout
        assert "nowhere" in member.refused("status", "--context=nowhere")
        (broken := tmp_path / "broken").write_text("users: [{user: {token: hush\n- clusters:")
        said = member.refused("status", "--kubeconfig", broken)
        assert str(broken) in said and "hush" not in said
        admin = ["--kubeconfig", team.api.kubeconfig]
        assert member.table(*admin, "-A", "tune")[0][:2] == [team.namespace, "watchedjob/b"]
        assert 'User "nobody" cannot list' in member.refused("status", *admin, "--as=nobody")

        narrow = User(team.api, tmp_path, "narrow", team.namespace, rule(["nccljobs"], *READ))
        done = narrow("status", "-o=name")
        assert done.stdout == "nccljob.rankwarden.dev/train\n" and "watchedjobs" in done.stderr
        assert narrow.json("why", "train", "--json")["source"] == "none"
        assert 'cannot list resource "watchedjobs"' in narrow.refused("why", "sts/tune")

    def test_status_alone_explains_an_incident_and_its_text_stays_text(self, member):
        done = member("why", "job/train", "--html=page.html")
        assert "cannot fetch the evidence" in done.stderr and NOT_ENFORCED in done.stdout
        assert done.stdout.startswith("crashed: Rank 3 said \\u{1b}[2J\\n<script>")
        page = (member.folder / "page.html").read_text()
        assert "alert(1)" in page and "<script" not in page and "Rank 3 is late." in page
        wide = member("status", "-o=wide").stdout
        assert len(wide.splitlines()) == 8 and "\x1b" not in wide + page + done.stdout

        done = member("why", "job/train", "--incident=1", "--bundle=none.tar.gz", code=1)
        assert done.stdout.startswith("absent: ") and not (member.folder / "none.tar.gz").exists()
        assert "no incident 7 on record, only 1, 2" in member.refused(
            "why", "job/train", "--incident=7"
        )

    def test_only_a_watched_job_that_is_enforced_is_asked_to_restart(self, team, member):
        def asked(name):
            annotations = team.api.get("watchedjobs", name, team.namespace)["metadata"][
                "annotations"
            ]
            return annotations.get("rankwarden.dev/restart")

        assert NOT_ENFORCED in member.refused("restart", "job/train") and not asked("a")
        assert "restart requested" in member("restart", "tune", "--wait=false").stdout
        first = asked("b")
        assert "the request is still pending" in member.refused("restart", "tune", "--timeout=1ms")
        assert first and asked("b") != first

    def test_kubectl_and_bash_complete_commands_flags_and_names(self, member):
        def kubectl(*words):
            *lines, _ = member.run(
                "kubectl", "__complete", "rankwarden", *words
            ).stdout.splitlines()
            return [line.split("\t")[0] for line in lines]

        assert kubectl("re") == ["restart", "release"]
        assert kubectl("why", "t") == ["train", "tune"]
        assert kubectl("dump", "job/") == ["job/train"]
        assert kubectl("why", "-n", "kube-system", "") == []

        def bash(line):
            script = (
                "source <(rankwarden completion bash); COMP_LINE=$1 COMP_POINT=${#1} _rankwarden"
            )
            return member.run("bash", "-c", script + '; echo "${COMPREPLY[@]}"', "-", line).stdout

        assert bash("rankwarden restart ") == "serve sweep train tune\n"
        assert bash("rankwarden status --context=arn:o") == "other\n"


def test_an_administrator_of_nodes_takes_them_out_and_brings_them_back(stage, tmp_path):
    stage.start(3)
    api, rules = stage.api, [rule(["nodequarantines"], *READ, "create", "patch", "delete")]
    blind = User(api, tmp_path, "blind", "default", *rules, everywhere=True)
    rules.append(rule(["nodes"], *READ, group=""))
    admin = User(api, tmp_path, "admin", "default", *rules, everywhere=True)
    spec = lambda node: api.get("nodequarantines", node)["spec"]
    api.create("nodequarantines", node_quarantine("n1", reason="Xid 79", reportOnly=True))

    done = admin("quarantine", "n9", "node/n0", "n1", code=1)
    assert done.stdout == "node/n0 quarantined\nnode/n1 quarantined\n"
    assert "n9: there is no such node" in done.stderr and not api.get("nodequarantines", "n9")
    assert [api.taints(f"n{number}") for number in range(3)] == [[TAINT], [TAINT], []]
    assert spec("n1") == {"reason": "Xid 79", "release": "manual", "reportOnly": False}
    assert "already" in admin("quarantine", "n0", "--reason=A fan", "--release=automatic").stdout
    assert spec("n0") == {"reason": "A fan", "release": "automatic", "reportOnly": False}
    offered = admin.run("kubectl", "__complete", "rankwarden", "release", "").stdout
    assert offered.split() == ["n0", "n1", ":4"]

    assert admin("release", "n0", "n2").stdout == "node/n0 released\nnode/n2 already released\n"
    assert api.taints("n0") == []
    assert "no such node" in blind.refused("quarantine", "n9")
    assert blind("release", "n1", "n9").stdout.count("release requested") == 2
    wait_for(lambda: not api.taints("n1") and not api.list("nodequarantines"))
    nobody = ["--kubeconfig", api.kubeconfig, "--as=nobody"]
    assert 'cannot delete resource "nodequarantines"' in admin.refused("release", "n0", *nobody)


def stand_behind_the_service(stage):
    """The proxy reaches only pods, so one is made up with the address of the stage's operator."""
    service = stage.api.get("services", "rankwarden", NAMESPACE)["spec"]
    (name,) = (port["targetPort"] for port in service["ports"] if port["port"] == 443)
    pod = demo("any")["spec"]["template"]
    pod["metadata"] = {"name": "outside", "labels": service["selector"]}
    pod["spec"]["containers"][0]["ports"] = [{"name": name, "containerPort": stage.operator.port}]
    pod["spec"]["nodeName"] = "n0"
    stage.api.create("pods", pod, NAMESPACE)
    status = {"phase": "Running", "podIP": "10.88.0.1"}
    status["conditions"] = [{"type": "Ready", "status": "True"}]
    stage.api.patch("pods", "outside/status", {"status": status}, NAMESPACE)
    wait_for(lambda: stage.api.get("endpoints", "rankwarden", NAMESPACE).get("subsets"))


def guesses(sidecar, job):
    """The answers to a pod that asks the operator for the job's evidence, with keys of its own."""
    connection = sidecar.stage.operator.connect(sidecar.tls)
    for number in range(1000):
        key = {"Rankwarden-Evidence-Key": f"{NAMESPACE}/rankwarden/{number:032x}"}
        connection.request("GET", f"/v1/bundles/nccljobs/{job.namespace}/job/incident-1", None, key)
        with connection.getresponse() as answer:
            assert answer.read() and answer.status in (403, 429)
            yield answer.status


def test_evidence_comes_from_an_object_store_until_it_is_deleted_there(stage, tmp_path):
    with Store(tmp_path) as store:
        stage.start(1, **store.settings)
        stand_behind_the_service(stage)
        job = stage.job(replicas=1, recovery={"backoff": "1ms"})
        job.until("Running", 1)
        stage.fail(job, 0, exited(1, message="KeyError: 'x'"))
        (incident,) = job.until("Running", 2)["incidents"]
        large = os.urandom(3 << 20)
        assert stage.sidecar(job, 0).send(large, path="/v1/evidence/incident/1/true")[0] == 200

        viewer = User(stage.api, tmp_path, "viewer", job.namespace, rule(JOBS, "get"))
        guesser = stage.sidecar(job, 0)
        wait_for(lambda: 429 in guesses(guesser, job), "a limit on guessing")
        viewer("why", "job", "--bundle=it.tar.gz")
        with tarfile.open(viewer.folder / "it.tar.gz") as files:
            assert files.extractfile("slot-0.tar.gz").read() == large
            (index := tmp_path / "index").write_bytes(files.extractfile("incident.json").read())
        assert analyze(index)["summary"] == incident["summary"]

        # The evidence of an incident that is new would be waited for.
        stage.operator.kill()
        old = {"status": {"incidents": [incident | {"actedAt": THEN}]}}
        stage.api.patch("nccljobs", "job/status", old, job.namespace)
        assert store.ask("DELETE", f"{incident['bundle']}/incident.json") is not None
        stage.operator.start()
        gone = f"the evidence is no longer in {incident['bundle']}"
        wait_for(lambda: gone in viewer("why", "job", "--html=page.html").stderr, "the operator")
        assert "KeyError" in (viewer.folder / "page.html").read_text()

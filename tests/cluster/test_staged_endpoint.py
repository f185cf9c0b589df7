"""What the operator takes from agents, and where it keeps it, on the control plane alone."""

import base64
import json
import signal
import ssl
import subprocess

import pytest

from jobs import causes
from operators import HOST, NAMESPACE, analyze, install
from stage import ECC, FINISHED, KILLED, exited
from store import Store
from support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("stage")


def test_a_forged_replayed_oversized_or_other_pods_report_is_refused_and_changes_nothing(stage):
    stage.start(3)
    job = stage.job()
    job.until("Running", 1)
    liar, other = (stage.sidecar(job, slot) for slot in range(2))
    fault = lambda **rank: liar.report() | {"ranks": [liar.rank | ECC | rank]}
    old, before = fault(), job.get()
    assert liar.send(liar.report())[0] == 200

    token = lambda **spec: stage.api.token_for("default", job.namespace, **spec)
    head, _, signature = liar.token.split(".")
    bound = {"kind": "Pod", "apiVersion": "v1", "name": "job-0"}
    for case, report, forged, want in [
        ("no token", fault(), "nonsense", 401),
        ("bound to no pod", fault(), token(audiences=["rankwarden.dev"]), 401),
        ("for the API server", fault(), token(boundObjectRef=bound), 401),
        (
            "another pod's claims",
            fault(rank=1),
            f"{head}.{other.token.split('.')[1]}.{signature}",
            401,
        ),
        ("replayed", old, None, 409),
        ("replayed without its number", old | {"sequence": 0}, None, 409),
        ("another pod's rank", fault(rank=1), None, 403),
        ("another pod's node", fault(node=job.holder(1)[1]), None, 403),
        ("oversized", fault(padding="x" * (8 << 20)), None, 413),
        ("a bomb", fault(comms=[{}] * 300_000), None, 400),
        ("no report", {"version": "one"}, None, 400),
    ]:
        assert liar.send(report, forged)[0] == want, case
    assert liar.send(b"files", path="/v1/evidence/incident/1/true")[0] == 403
    assert 429 in (liar.send(liar.report())[0] for _ in range(9999))
    assert other.send(other.report())[0] == 200
    assert job.get() == before

    # Had any been taken, this would not be the first incident.
    stage.fail(job, 1, KILLED)
    assert causes(job.until("Running", 2)) == [("crashed", "1")]
    assert not stage.api.list("nodequarantines")


def upgraded(stage, name):
    """A running job whose agents turn out to speak protocol version 1."""
    job = stage.job(name)
    job.until("Running", 1)
    sidecars = [stage.sidecar(job, slot) for slot in range(2)]
    for sidecar in sidecars:
        sidecar.version = 1
    job.until_condition("Watching", "AgentVersionMismatch")
    return job, sidecars


def test_a_job_whose_agents_are_too_old_trains_on_says_so_and_ends_with_its_ranks(stage):
    stage.start(2)
    job, sidecars = upgraded(stage, "job")
    message = job.status()["message"]
    assert "too old" in message and "kubectl rankwarden restart job" in message
    stage.until(lambda: all(it.order == {"kind": "wait"} for it in sidecars))
    assert "too old" in job.until_event("AgentVersionMismatch")
    for sidecar in sidecars:
        sidecar.end(FINISHED)
    assert causes(job.until("Succeeded", 1)) == []
    stage.until(lambda: all(it.order == {"kind": "exit", "success": True} for it in sidecars))


def test_pods_whose_agents_are_too_old_are_stopped_and_replaced_when_the_job_restarts(stage):
    stage.start(6)
    failed, asked, suspended = (upgraded(stage, it) for it in ["failed", "asked", "suspended"])
    before = [set(job.uids().values()) for job, _ in [failed, asked]]
    failed[1][1].end(exited(1))
    restart = {"metadata": {"annotations": {"rankwarden.dev/restart": "1"}}}
    stage.api.patch("nccljobs", "asked", restart, asked[0].namespace)
    stage.api.patch("nccljobs", "suspended", {"spec": {"suspend": True}}, suspended[0].namespace)
    assert causes(suspended[0].until("Suspended", 1)) == []
    for (job, _), uids, want in zip([failed, asked], before, [["unknown"], []], strict=True):
        status = job.until("Running", 2)
        assert [it["cause"] for it in status.get("incidents", [])] == want
        assert not uids & set(job.uids().values()) and "too old" not in status["message"]


def test_a_certificate_from_someone_elses_secret_is_served_and_followed(stage, tmp_path):
    def issue(name, *flags):
        new = ["-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run(
            ["openssl", "req", *new, *files, *flags], cwd=tmp_path, check=True, capture_output=True
        )

    def renew(name):
        signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
        issue(name, *signed, "-addext", f"subjectAltName=DNS:{HOST}")
        files = {"ca.crt": "ca.crt", "tls.crt": f"{name}.crt", "tls.key": f"{name}.key"}
        data = {
            key: base64.b64encode((tmp_path / file).read_bytes()).decode()
            for key, file in files.items()
        }
        stage.api.patch("secrets", "theirs", {"data": data}, NAMESPACE)

    def served():
        tls = ssl.create_default_context(cafile=tmp_path / "ca.crt")
        with stage.operator.connect(tls).sock as line:
            return line.getpeercert()["subject"][0][0][1]

    tls = {"secretName": "theirs"}
    install(stage.api, {"replicas": 0, "tls": tls})
    stage.api.create("secrets", {"metadata": {"name": "theirs"}}, NAMESPACE)
    stage.start(1, tls=tls, leaseSeconds=3)
    issue("ca", "-addext", "keyUsage=keyCertSign")
    renew("first")
    stage.job(replicas=1).until("Running", 1)
    assert served() == "first"
    renew("second")
    wait_for(lambda: served() == "second")
    stage.operator.kill()
    install(stage.api, {"replicas": 0})


def test_bundles_reach_an_object_store_and_one_that_hangs_delays_no_restart(stage, tmp_path):
    with Store(tmp_path) as store:
        stage.start(2, **store.settings)
        job = stage.job(recovery={"backoff": "1ms"})
        job.until("Running", 1)
        stage.fail(job, 1, exited(1, message="KeyError: 'x'"))
        incident = job.until("Running", 2)["incidents"][0]
        fetch = lambda name: store.ask("GET", f"{incident['bundle']}/{name}")
        (tmp_path / "incident.json").write_bytes(wait_for(lambda: fetch("incident.json")))
        assert analyze(tmp_path / "incident.json")["summary"] == incident["summary"]
        assert len(json.loads(fetch("incident.json"))["ranks"]) == 2
        sidecar = stage.sidecar(job, 1)
        answers = [
            sidecar.send(it, path="/v1/evidence/incident/1/true")[0] for it in [b"files", b"others"]
        ]
        assert (answers, fetch("slot-1.tar.gz")) == ([200, 409], b"files")

        store.process.send_signal(signal.SIGSTOP)
        stage.fail(job, 0, KILLED)
        job.until("Running", 3)
        assert "EvidenceNotSaved" not in dict(job.events()), "the restart waited for the store"

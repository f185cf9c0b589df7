"""What the operator takes from agents, and where it keeps it, on the control plane alone."""

import base64
import datetime
import json
import signal
import ssl
import subprocess

import pytest

from jobs import causes
from operators import HOST, NAMESPACE, analyze, install
from stage import ECC, KILLED, exited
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


def test_a_restart_that_an_older_operator_stored_is_finished_with_its_older_sidecars(stage):
    stage.start(2)
    job = stage.job()
    job.until("Running", 1)
    sidecars, uids = [stage.sidecar(job, slot) for slot in range(2)], job.uids()
    stage.operator.kill()
    now = datetime.datetime.now(datetime.UTC).strftime("%FT%TZ")
    incident = {
        "cause": "absent",
        "culpritRanks": "1",
        "action": "restart",
        "summary": "Late.",
        "evidence": [],
    }
    incident |= {"attempt": 1, "decision": "Restarting.", "detectedAt": now, "actedAt": now}
    status = {"phase": "Stopping", "attempt": 1, "message": "", "restarts": 1, "startTime": now}
    status |= {"master": "10.9.0.1:20000", "incidents": [incident]}
    stage.api.call("PUT", "nccljobs", "job/status", job.namespace, job.get() | {"status": status})
    for sidecar in sidecars:
        sidecar.is_old = True
    stage.operator.start()
    stage.until(lambda: sidecars[0].order["kind"] == "stop")
    assert sidecars[0].order["incident"]["summary"] == "Late."
    job.until("Running", 2)
    stage.fail(job, 0, KILLED)
    status = job.until("Running", 3)
    assert (causes(status), status["restarts"]) == ([("crashed", "0"), ("absent", "1")], 2)
    assert job.uids() == uids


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

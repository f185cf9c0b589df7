"""`kubectl rankwarden` on real jobs, for tenants who have no rights outside their namespace."""

import http.client
import json
import os
import signal
import tarfile

from jobs import FOREVER, REAL, Job, causes, demo, kill_rank, pod_spec, rank_process
from operators import NAMESPACE, analyze
from support.waiting import wait_for
from users import JOBS, READ, User, rule


def proxy(user, path, key="", method="GET", service="https:rankwarden:443"):
    """The status of the answer to a request of the user's own making."""
    connection = REAL.connect()
    headers = {"Authorization": f"Bearer {user.token}", "Rankwarden-Evidence-Key": key}
    url = f"/api/v1/namespaces/{NAMESPACE}/services/{service}/proxy/v1/bundles/{path}"
    connection.request(method, url, headers=headers)
    return connection.getresponse().status


def test_a_tenant_sees_a_stall_dumps_and_restarts_the_job_and_gets_the_evidence_of_a_crash(
    tmp_path,
):
    resource = demo("asked", *FOREVER, watch={"stallTimeout": "20m"}, recovery={"backoff": "1ms"})
    pod_spec(resource)["terminationGracePeriodSeconds"] = 1
    job = Job.of(resource)
    owner = User(REAL, tmp_path, "owner", job.namespace, rule(JOBS, *READ, "patch"))
    viewer = User(REAL, tmp_path, "viewer", job.namespace, rule(["nccljobs"], "get"))
    with (watched := tmp_path / "watched").open("w") as out:
        watch = owner.start("kubectl", "rankwarden", "status", "--watch", stdout=out)
    rows = lambda: [line.split()[2:-1] for line in watched.read_text().splitlines()]
    try:
        job.until("Running", 1)
        job.trains_on(1)
        os.kill(rank_process("asked-1", 1), signal.SIGSTOP)
        wait_for(lambda: ["Stalled", "2", "1", "frozen", "1"] in rows(), "the stall")
        words = viewer("why", "asked").stdout
        assert words.startswith("frozen: Rank 1 ") and "None yet" in words
        assert "rankwarden acts after a wait of" in " ".join(words.split())
        assert "rankwarden dump` saves" in viewer.refused("why", "asked", "--bundle=none.tar.gz")
        for verb in ["dump", "restart"]:
            assert 'cannot patch resource "nccljobs"' in viewer.refused(verb, "asked")

        dump = owner.json("dump", "asked", "--json")
        assert (dump["source"], dump["cause"], dump["culprit_ranks"]) == ("dump", "frozen", [1])
        assert analyze(owner.folder / "asked-dump-1.tar.gz")["summary"] == dump["summary"]

        uids = job.uids()
        said = owner("restart", "nccljob/asked").stdout
        assert said == "nccljob.rankwarden.dev/asked restarted, in attempt 2\n"
        status = job.status()
        assert (status["phase"], status["attempt"], job.uids()) == ("Running", 2, uids)
        assert (causes(status), status["restarts"], status["freeRestarts"]) == ([], 0, 0)
        job.until_event("RestartRequested")

        job.trains_on(1)
        cause, _ = owner("dump", "asked", "--bundle=well.tar.gz").stdout.split(":", 1)
        # On a busy machine one rank may well be late.
        assert analyze(owner.folder / "well.tar.gz")["cause"] == cause in ("none", "straggler")
        with tarfile.open(owner.folder / "well.tar.gz") as files:
            assert b" loss " in files.extractfile("slot-0/rank-0/output.log").read()
            assert "slot-1/rank-1/traces.json" in files.getnames()
        job.trains_on(1)
        assert job.status()["attempt"] == 2

        kill_rank("asked-1", 1)
        key = job.until("Running", 3)["evidenceKey"]
        # Only one of the two replicas has it, and each request goes to either.
        outputs = ["--html=page.html", "--bundle=crash.tar.gz"]
        done = viewer("why", "asked", "--incident=1", "-o=json", *outputs)
        crash = json.loads(done.stdout)
        assert "warning" not in done.stderr
        assert (crash["cause"], crash["culprit_ranks"], crash["number"]) == ("crashed", [1], 1)
        assert analyze(viewer.folder / "crash.tar.gz")["summary"] == crash["summary"]
        page = (viewer.folder / "page.html").read_text()
        assert crash["decision"] in page and "Rank 1 (culprit)" in page
        assert viewer.json("why", "asked", "--dump", "--json", "--bundle=again")["number"] == 2

        # A key opens its own job's evidence, to whoever has it, and nothing else.
        other = Job.of(demo("asked", suspend=True))
        stranger = User(REAL, tmp_path, "stranger", other.namespace, rule(JOBS, *READ))
        assert 'cannot get resource "nccljobs"' in stranger.refused(
            "why", "asked", "-n", job.namespace
        )
        other.until("Suspended")
        assert "has no running ranks to dump; it is Suspended" in stranger.refused("dump", "asked")
        path = f"nccljobs/{job.namespace}/asked/incident-1"
        assert proxy(stranger, path, key) == http.client.OK
        assert proxy(stranger, f"{path}/notes.txt", key) == http.client.BAD_REQUEST
        assert [
            proxy(stranger, path),
            proxy(stranger, f"{path}/incident.json", key[:-1] + "x"),
            proxy(stranger, path.replace(job.namespace, other.namespace), key),
            proxy(stranger, path.replace("asked", "nobody"), key),
            proxy(stranger, path, key, method="POST"),
            proxy(stranger, path, key, service="https:rankwarden:sidecars"),
        ] == [http.client.FORBIDDEN] * 6
        other.delete()

        job.delete()
        wait_for(lambda: rows()[-1][:3] == ["Deleted", "2", "3"], "the deletion")
        assert rows()[0] == ["STATUS", "RANKS", "ATTEMPT", "CAUSE", "CULPRIT"]
    finally:
        watch.kill()
        watch.wait()
        print(watched.read_text())

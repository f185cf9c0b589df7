"""Secrets stay out of all that `analyze`, `why` and `run` write, and reports stay private."""

import json
import os
import stat
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# Put together here, so that no scanner finds a token in this file. Each has the word "Leak".
TOKEN = "hf_" + "Leak" * 9
URL = f"https://{'Leak7' * 5}@git.example/r.git"
ARGUMENTS = ["false", "--password", "Leak 1", "--api-key=Leak2", "-u", "bob:Leak3", URL, TOKEN]
VARIABLES = {"SITE_TOKEN": "Leak-of-the-site", "LICENCE": "Leak-of-the-licence"}
REDACTED = (
    "['false', '--password', '[redacted]', '--api-key=[redacted]', '-u', 'bob:[redacted]', "
    "'https://[redacted]@git.example/r.git', '[redacted]']"
)


def rankwarden(folder, *args, **options):
    command = [os.environ["RANKWARDEN_BINARY"], *args]
    env = os.environ | VARIABLES | {"RANKWARDEN_SECRETS": "LICENCE"}
    options = {"capture_output": True, "text": True, "umask": 0, **options}
    return subprocess.run(command, cwd=folder, env=env, **options)


def analyze(folder, *args, **options):
    return rankwarden(folder, "analyze", *args, **options)


def crash(folder, message, encoding="utf-8"):
    lines = [
        "Traceback (most recent call last):",
        '  File "/app/train.py", line 9, in <module>',
        '    login(password="Leak4", eos_token="</s>")',
        f"OSError: {message}",
    ]
    (folder / "job.log").write_text("".join(f"[rank1]: {line}\n" for line in lines), encoding)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_output_of_analyze_has_a_secret(tmp_path, encoding):
    crash(tmp_path, f"{ARGUMENTS} with {' and '.join(VARIABLES.values())}", encoding)
    (tmp_path / f"empty-{TOKEN}").touch()
    words = analyze(tmp_path, ".", "--html", "page.html", "--trace", "trace.json")
    data = analyze(tmp_path, "job.log", "--json")
    said = f"OSError: {REDACTED} with [redacted] and [redacted]"
    assert said in words.stdout and said in json.loads(data.stdout)["summary"]
    assert 'login(password="[redacted]", eos_token="</s>")' in words.stdout
    assert "empty-[redacted]: left out" in words.stderr
    files = [(tmp_path / name).read_text() for name in ["page.html", "trace.json"]]
    for output in [words.stdout, words.stderr, data.stdout, *files]:
        assert "[redacted]" in output and "Leak" not in output


def test_a_variables_value_is_not_cut_in_two(tmp_path):
    crash(tmp_path, f"{'x' * 380} {VARIABLES['LICENCE']} is refused")
    done = analyze(tmp_path, "job.log")
    assert "xxx [red" in done.stdout and "Leak" not in done.stdout


@pytest.mark.parametrize("args", [[URL], ["job.log", "--rules", "rules.yaml"]])
def test_nor_has_an_error(tmp_path, args):
    crash(tmp_path, "no")
    (tmp_path / "rules.yaml").write_text(f"rules: {TOKEN}")
    done = analyze(tmp_path, *args)
    assert done.returncode == 2 and "[redacted]" in done.stderr and "Leak" not in done.stderr


def test_only_its_owner_can_read_a_report(tmp_path):
    crash(tmp_path, "no")
    old, new = tmp_path / "page.html", tmp_path / "trace.json"
    old.write_text("old " * 100_000)
    old.chmod(0o666)
    analyze(tmp_path, "job.log", "--html", old, "--trace", new, check=True)
    assert [mode(old), mode(new)] == [0o600, 0o600]
    assert old.read_text().rstrip().endswith("</html>")


def test_a_report_can_go_to_a_pipe(tmp_path):
    crash(tmp_path, "no")
    assert "</html>" in analyze(tmp_path, "job.log", "--html", "/dev/stdout", check=True).stdout
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    pipe.chmod(0o644)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        analyze(tmp_path, "job.log", "--trace", pipe, check=True)
        assert json.load(reader) and mode(pipe) == 0o644


def test_a_failed_commands_arguments_stay_out_of_a_runs_evidence(start, tmp_path):
    (tmp_path / "arguments.json").write_text(json.dumps(ARGUMENTS))
    script = tmp_path / "job.py"
    script.write_text(
        "import json, subprocess, sys\nsubprocess.run(json.load(open(sys.argv[1])), check=True)\n"
    )
    run = start("run", script, tmp_path / "arguments.json").finish(1)
    assert str(ARGUMENTS) in run.err
    assert REDACTED in run.report["incidents"][0]["summary"]
    assert REDACTED in (run.evidence(0) / "output.log").read_text()
    saved = [file for file in (run.folder / "state").rglob("*") if file.is_file()]
    for file in [*saved, run.folder / "report.json"]:
        assert b"Leak" not in file.read_bytes(), file


@pytest.fixture
def why(tmp_path):
    """Runs `why` on a stand-in for an API server, whose one job has secrets everywhere."""
    said, at = f"{URL} refuses {VARIABLES['SITE_TOKEN']}", "2026-01-01T00:00:00Z"
    verdict = {"cause": "crashed", "action": "restart", "summary": said, "attempt": 1}
    incident = verdict | {"decision": said, "detectedAt": at, "actedAt": at}
    status = {"phase": "Failed", "attempt": 2, "restarts": 1, "message": f"Over: {said}"}
    status |= {"incidents": [incident | {"number": n} for n in [2, 1]], "evidenceKey": "a/b/c"}
    answers = {
        "job": {"metadata": {"name": "job", "namespace": "default"}, "status": status},
        "incident-2": {"parts": {"incident.json": 1}, "shared": True},
        "incident.json": {"incident": verdict | {"summary": f"Saved: {said}"}, "ranks": []},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answers[self.path.split("/")[-1].rstrip("?")]).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        command = ["why", "--kubeconfig", "config", "nccljob/job"]
        yield lambda *args: rankwarden(tmp_path, *command, *args, check=True).stdout
        server.shutdown()


def test_no_output_of_why_has_a_secret(why, tmp_path):
    page, bundle = tmp_path / "page.html", tmp_path / "bundle.tar.gz"
    of_evidence = why("--html", page, "--bundle", bundle)
    assert of_evidence.startswith("crashed: Saved: ")
    for output in [why(), why("--json"), of_evidence, page.read_text()]:
        assert "git.example/r.git refuses [redacted]" in output and "Leak" not in output
    with tarfile.open(bundle) as archive:
        assert [mode(page), mode(bundle), archive.getmember("incident.json").mode] == [0o600] * 3


def test_a_secret_argument_is_redacted_where_the_job_repeats_it(start):
    script = "import sys; raise PermissionError(sys.argv[2] + ' was rejected')"
    run = start("run", "--", "python", "-c", script, "--api-key", "plain-words").finish(1)
    assert "[redacted] was rejected" in run.report["incidents"][0]["summary"]
    assert "plain-words" not in (run.evidence(0) / "output.log").read_text()

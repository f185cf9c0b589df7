"""What listens to the operator: a real Prometheus, a real Alertmanager and a webhook's receiver."""

import contextlib
import json
import subprocess
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

from support.system import free_port
from support.waiting import wait_for

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(address, path, **query):
    """Returns None while nobody listens, or the server is not ready."""
    try:
        with DIRECT.open(f"http://{address}{path}?{urllib.parse.urlencode(query)}") as answer:
            return answer.read().decode()
    except urllib.error.HTTPError as error:
        assert error.code == 503, error.read()
    except OSError:
        pass


class Server(contextlib.AbstractContextManager):
    def __init__(self, folder, program, config, *flags):
        self.address, self.log = f"127.0.0.1:{free_port()}", folder / f"{program}.log"
        (folder / f"{program}.json").write_text(json.dumps(config))
        ours = [f"--config.file={program}.json", f"--web.listen-address={self.address}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([program, *ours, *flags], cwd=folder, stderr=log)

    def __enter__(self):
        def is_ready():
            assert self.process.poll() is None, self.log.read_text()
            return get(self.address, "/-/ready")

        wait_for(is_ready)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Alertmanager(Server):
    def __init__(self, folder):
        config = {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}
        flags = ["--storage.path=alerts", "--cluster.listen-address="]
        super().__init__(folder, "alertmanager", config, *flags)

    def alerts(self, namespace):
        return json.loads(get(self.address, "/api/v2/alerts", filter=f'namespace="{namespace}"'))


class Prometheus(Server):
    def __init__(self, folder, targets, rules=None, alertmanager=None):
        """Its targets get the labels that prometheus-operator would give them."""
        static = [
            {"targets": [target], "labels": {"namespace": "rankwarden", "pod": pod}}
            for pod, target in targets.items()
        ]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "scrape_configs": [{"job_name": "rankwarden/rankwarden", "static_configs": static}],
        }
        if rules:
            (folder / "rules.json").write_text(json.dumps(rules))
            config["rule_files"] = ["rules.json"]
            receiver = {"static_configs": [{"targets": [alertmanager.address]}]}
            config["alerting"] = {"alertmanagers": [receiver]}
        self.began = time.time()
        super().__init__(folder, "prometheus", config, "--storage.tsdb.path=samples")

    def ask(self, path, **query):
        return json.loads(get(self.address, f"/api/v1/{path}", **query))["data"]

    def now(self, query):
        """The labels and the value of each series."""
        found = self.ask("query", query=query)["result"]
        return [(it["metric"], float(it["value"][1])) for it in found]

    def values(self, query):
        return [value for _, value in self.now(query)]

    def ever(self, query):
        """Every number that the query has had."""
        found = self.ask("query_range", query=query, start=self.began, end=time.time(), step=0.5)
        values = (value for it in found["result"] for _, value in it["values"])
        return [float(value) for value in values if value not in ("NaN", "+Inf")]


class Receiver(HTTPServer):
    """Answers with these statuses in turn, and then with 200."""

    def __init__(self, *statuses):
        self.posts, answers = [], iter(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(handler):
                body = handler.rfile.read(int(handler.headers["Content-Length"]))
                self.posts.append(json.loads(body))
                handler.send_response(next(answers, 200))
                handler.end_headers()

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

"""An attached pod without Kubernetes: the real agent, shim and inspector, and a played operator."""

import contextlib
import json
import os
import signal
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.system import environments, free_port
from support.waiting import wait_for

SECRET = "not-for-anyones-eyes"


class Pod:
    def __init__(self, folder):
        self.folder = folder = Path(folder)
        self.report, self.wanted, self.order_given = {}, [], {"kind": "watch", "attempt": 1}
        binary, assets = os.environ["RANKWARDEN_BINARY"], folder / "files/assets"
        for name in ["files", "shared", "orders"]:
            (folder / name).mkdir(parents=True)
        subprocess.check_call([binary, "install", folder / "files/rankwarden", "--assets", assets])
        self.env = os.environ | {
            "LD_PRELOAD": (assets / "ld.so.preload").read_text().strip(),
            "RANKWARDEN_SHIM": str(assets / "python"),
            "RANKWARDEN_SHARED": str(folder / "shared"),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "HF_TOKEN": SECRET,
            "SITE_CODE": SECRET,
            "TEST_RUN": str(folder),
        }
        (folder / "token").write_text("any")
        flags = {
            "shared": folder / "shared",
            "incidents": folder / "files/incidents",
            "operator": f"https://127.0.0.1:{self.serve()}",
            "token": folder / "token",
            "authority": (folder / "tls.crt").read_text(),
        }
        flags = [f"--{name}={value}" for name, value in flags.items()]
        self.attendant = subprocess.Popen([binary, "attend", "--", "agent", "--attached", *flags])

    def serve(self):
        certificate, key, pod = self.folder / "tls.crt", self.folder / "tls.key", self
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=operator"
        extensions = ["subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"]
        command = ["openssl", *request.split(), "-out", certificate, "-keyout", key]
        command += [word for extension in extensions for word in ("-addext", extension)]
        subprocess.run(command, check=True, capture_output=True)

        class Operator(BaseHTTPRequestHandler):
            def do_POST(self):
                pod.report = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                order, wants = pod.order_given, {"stacks": pod.wanted}
                body = json.dumps({"version": 2, "order": order, "wants": wants}).encode()
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Operator)
        self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        return self.server.server_port

    def start(self, *command, **env):
        with (self.folder / "out").open("ab") as out:
            return subprocess.Popen(list(map(str, command)), env=self.env | env, stdout=out)

    def order(self, rank, what):
        (self.folder / f"orders/{rank}").write_text(what)

    def rank(self, number):
        return next((it for it in self.report.get("ranks", []) if it["rank"] == number), {})

    def until(self, number, condition, what):
        """The rank's evidence, once it meets the condition."""
        return wait_for(lambda: (it := self.rank(number)) and condition(it) and it, what)

    def until_training(self, ranks):
        for rank in range(ranks):
            self.until(rank, lambda it: it["operations"] > 3, f"rank {rank} to train")

    def close(self):
        """Ends what it has started, as the end of its containers would."""
        for pid, env in environments().items():
            if env.get("TEST_RUN") == str(self.folder):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.order_given = {"kind": "wait"}
        self.attendant.terminate()
        assert self.attendant.wait() == 0
        self.server.shutdown()


def exit_of(rank):
    return rank["process"].get("exit")

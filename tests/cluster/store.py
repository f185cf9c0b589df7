"""A real object store, with one bucket."""

import contextlib
import os
import subprocess

from support.system import free_port
from support.waiting import wait_for

USER, PASSWORD = "tester", "not-a-secret"


class Store(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self.address = f"127.0.0.1:{free_port()}"
        (folder / "store/bucket").mkdir(parents=True)
        env = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
        env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        command = ["minio", "server", "--quiet", "--address", self.address, folder / "store"]
        self.process = subprocess.Popen(command, env=os.environ | env)

    def __enter__(self):
        wait_for(lambda: self.ask("GET", "s3://bucket"), "the store")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def settings(self):
        """What has a stage's operator keep its evidence here."""
        env = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}
        env |= {"AWS_ENDPOINT": f"http://{self.address}", "AWS_ALLOW_HTTP": "true"}
        return {"env": env, "evidence": {"url": "s3://bucket/evidence"}}

    def ask(self, method, url):
        """The body of the answer, or None if the request fails."""
        curl = [
            "curl",
            "-fs",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-X",
            method,
        ]
        curl += ["--user", f"{USER}:{PASSWORD}", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        address = url.replace("s3://", f"http://{self.address}/")
        done = subprocess.run([*curl, address], capture_output=True)
        return None if done.returncode else done.stdout

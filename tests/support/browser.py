"""A real browser, for the pages that rankwarden writes."""

import json
import os
import select
import shlex
import subprocess

from support.waiting import PATIENCE

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --remote-debugging-pipe""".split()


class Browser:
    """One tab of Chromium, driven over the pipe of its DevTools protocol."""

    def __init__(self, profile):
        command = [os.environ["RANKWARDEN_BROWSER"], *FLAGS, f"--user-data-dir={profile}"]
        # As root, Chromium starts only without its sandbox.
        command += ["--no-sandbox"] * (os.geteuid() == 0)
        # It reads commands from descriptor 3 and answers on 4.
        line = f"exec {shlex.join(command)} 3<&0 4>&1 </dev/null >&2"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen(["sh", "-c", line], **pipes)
        self.unread, self.events, self.calls, self.tab = b"", [], 0, {}
        target = self.call("Target.createTarget", url="about:blank")
        self.tab = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ["Page", "Network", "Log"]:
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the browser hangs"
            chunk = self.process.stdout.read(1 << 16)
            assert chunk, "the browser has exited"
            self.unread += chunk
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": params, **self.tab}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.calls:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, page, width=1280, scheme="light"):
        """Loads a page, which must need nothing else, raise no complaint and fit its window."""
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[preference])
        self.events.clear()
        self.call("Page.navigate", url=page.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()
        assert self.value("document.documentElement.scrollWidth") <= width
        fetched = [sent["request"]["url"] for sent in self.seen("Network.requestWillBeSent")]
        assert fetched == [page.as_uri()]
        assert self.seen("Log.entryAdded") == []

    def value(self, expression):
        options = {"returnByValue": True, "awaitPromise": True}
        reply = self.call("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        return self.value(
            f"[...document.querySelectorAll({selector!r})].map(e => e.textContent.trim())"
        )

    def close(self):
        # The browser ends when its pipe does.
        self.process.stdin.close()
        self.process.wait(PATIENCE)

"""What the end-to-end tests share: waiting for conditions, and running `rankwarden`."""

import json
import os
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOBS = ROOT / "tests/jobs"
# Only a test that fails ever waits this long.
PATIENCE = 180


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def environments():
    """The environment of each live process that can be read, by its id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            entries = (process / "environ").read_bytes().decode(errors="replace").split("\0")
        except OSError:
            continue
        found[int(process.name)] = dict(e.split("=", 1) for e in entries if "=" in e)
    return found


def summary(incident):
    return incident["cause"], incident["culprit_ranks"], incident["action"]


class Run:
    """One `rankwarden` process, with its output and its state in `folder`."""

    def __init__(self, folder, command, *args, env=(), **popen):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        environment = {
            **os.environ,
            "XDG_STATE_HOME": str(self.folder / "state"),
            "GLOO_SOCKET_IFNAME": "lo",
            "TEST_RUN": str(self.folder),
            **dict(env),
        }
        arguments = [command, "--report", self.folder / "report.json", *args]
        with (self.folder / "out").open("wb") as out, (self.folder / "err").open("wb") as err:
            self.process = subprocess.Popen(
                [os.environ["RANKWARDEN_BINARY"], *map(str, arguments)],
                **{"stdout": out, "stderr": err, "stdin": subprocess.DEVNULL, **popen},
                cwd=self.folder,
                env=environment,
            )

    @property
    def out(self):
        return (self.folder / "out").read_text(errors="replace")

    @property
    def err(self):
        return (self.folder / "err").read_text(errors="replace")

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def incidents(self):
        return [summary(incident) for incident in self.report["incidents"]]

    def processes(self):
        """The environments of the processes that this run has started and that still live."""
        mark = str(self.folder)
        ours = {pid: env for pid, env in environments().items() if env.get("TEST_RUN") == mark}
        ours.pop(self.process.pid, None)
        return ours

    def finish(self, code=0):
        """Waits for the exit, and checks that nothing is left behind."""
        assert self.process.wait(PATIENCE) == code, self.out + self.err
        assert self.processes() == {}
        return self

    def close(self):
        self.process.kill()
        self.process.wait()


def ddp(backend, fault, rank, *flags):
    """The arguments that run jobs/ddp.py on four ranks."""
    job = [JOBS / "ddp.py", backend, fault, rank]
    return ["run", "--nproc-per-node", 4, "--max-restarts", 3, *flags, *job]


def place_of(fault, job="ddp.py"):
    """The file and line at which a job plants `fault`."""
    lines = (JOBS / job).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# marks: {fault}"))
    return f"{job}:{number} "


def counting_plugin(folder, version):
    """Builds jobs/counting_plugin.c, which NCCL also finds by the name `counting`."""
    library = Path(folder) / "libnccl-profiler-counting.so"
    source = JOBS / "counting_plugin.c"
    subprocess.check_call(["cc", "-shared", "-fPIC", f"-DVERSION={version}", source, "-o", library])
    return str(library)

"""Runs `rankwarden`, and reads its output, report and evidence."""

import json
import os
import subprocess
from pathlib import Path

from support.system import environments
from support.waiting import PATIENCE


def summary(incident):
    return incident["cause"], incident["culprit_ranks"], incident["action"]


class Run:
    """One `rankwarden` process, with its output and its state in `folder`.

    `under` is a command that starts it, such as `srun` with its flags.
    """

    def __init__(self, folder, command, *args, env=(), under=(), **popen):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        environment = {
            **os.environ,
            "XDG_STATE_HOME": str(self.folder / "state"),
            "XDG_CONFIG_HOME": str(self.folder.parent / "config"),
            "GLOO_SOCKET_IFNAME": "lo",
            "TEST_RUN": str(self.folder),
            **dict(env),
        }
        arguments = [
            *under,
            os.environ["RANKWARDEN_BINARY"],
            command,
            "--report",
            self.folder / "report.json",
            *args,
        ]
        with (self.folder / "out").open("wb") as out, (self.folder / "err").open("wb") as err:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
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

    def evidence(self, rank):
        """The folder in which the first incident's evidence of a rank is saved."""
        (folder,) = self.folder.glob(f"state/rankwarden/*/attempt-1/rank-{rank}")
        return folder

    def analyze(self, rank=0):
        """The verdict of `analyze` on the first incident's evidence."""
        command = [os.environ["RANKWARDEN_BINARY"], "analyze", "--json", self.evidence(rank).parent]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    def traces(self, rank):
        return json.loads((self.evidence(rank) / "traces.json").read_text())["traces"]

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

"""The manual's fenced blocks, and how each is tested. One that is not listed here fails a test.

local/test_manual.py and cluster/test_manual.py carry the ways out.
"""

import os
import re
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.paths import ROOT
from support.waiting import PATIENCE, wait_for

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *ROOT.glob("charts/*/README.md"), *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)


class Parsed(str):
    """Why something is not run. Its syntax, its flags and its paths are still checked."""


# The first pattern that matches the start of "PAGE LANGUAGE: TEXT" decides. PAGE has no folder.
WAYS = {
    r"\S+ sh: helm (install|upgrade) ": "helm template",
    r"\S+ sh: helm uninstall ": Parsed("other tests share the release; test_upkeep.py does this"),
    r"\S+ sh: (docker|skopeo) ": Parsed("needs Docker or a registry"),
    r"\S+ sh: (cargo install|hack/image.py)": Parsed("makes a release build"),
    r"\S+ sh: tests/run": Parsed("is what runs this test"),
    r"\S+ sh: tests/gpu/": Parsed("needs a GPU"),
    r"check sh: rankwarden check": Parsed("needs a GPU"),
    r"performance sh: ": Parsed("is a benchmark of a release build"),
    r"(multi-node|launchers) sh: (#SBATCH|srun) ": Parsed("needs Slurm and GPUs"),
    r"operator sh: kubectl exec": Parsed("has placeholders"),
    r"bad-nodes sh: kubectl delete": Parsed("its object is made only in a dry run"),
    r"rescue sh: ": Parsed("is run by test_rescue.py"),
    r"quickstart sh: ": "quick start",
    r"\S+ sh: kubectl apply ": "dry run",
    r"\S+ sh: kubectl (get|logs|rankwarden (status|why|dump|restart))\b": "cluster",
    r"troubleshooting sh: kubectl rankwarden (incidents|nodes)\b": "cluster",
    r"\S+ sh: (cargo run -- |rankwarden (run|watch|demo|analyze) |torchrun )": "local",
    r"\S+ sh: (cd .*command -v rankwarden.*\n)?ln -s rankwarden ": "local",
    r"comm-lib sh: RANKWARDEN_FAULT=": "fault",
    r"comm-lib rust: ": Parsed("needs a GPU"),
    r"rescue python: ": Parsed("is a fragment; test_rescue.py runs both in whole scripts"),
    r"hints python: ": "hints",
    r"log-rules yaml: rules:": "site rules",
    r"\S+ yaml: apiVersion: rankwarden.dev/": "object",
    r"\S+ yaml: apiVersion: jobset": "job set",
    r"\S+ yaml: metadata:": "pod",
    r"\S+ yaml: (recovery|standby):": "job spec",
    r"\S+ yaml: networkPolicy:": "values",
    r"\S+ promql: ": "promql",
    r"run json: ": "report",
    r"monitoring json: ": Parsed("is abridged; test_monitoring.py receives a real one"),
    r"(run|analyze) text: rankwarden ": Parsed("is a synopsis"),
    r"comm-lib text: all-reduce": Parsed("is a message; comm-lib's own tests provoke it"),
    r"\S+ text: [^$]*─▶": Parsed("is a diagram"),
    r"\S+ mermaid: ": Parsed("is a diagram"),
}


@dataclass
class Piece:
    """A shell command, with the output that is shown for it, or a block in another language."""

    page: str
    language: str
    text: str
    shown: str = ""

    @property
    def pattern(self):
        label = f"{self.page} {self.language}: {self.text}"
        return next((it for it in WAYS if re.match(it, label)), None)

    @property
    def way(self):
        return WAYS.get(self.pattern)

    def __str__(self):
        return f"{self.page}: {self.text.splitlines()[0][:60]}"


def commands(block):
    """A continued line and a here-document are one command, and so is all that follows a `cd`."""
    return re.findall(r"^cd (?s:.*\S)|^.*<<(?:END)\n(?s:.*?)^END$|^(?:.*\\\n)*.+", block, re.M)


def pieces_of(path):
    page = "chart" if path.match("charts/*/*") else path.stem
    for language, text in FENCE.findall(path.read_text()):
        if language == "console":
            before, *entries = re.split(r"^\$ ", text, flags=re.M)
            assert not before, f"{path}: a console block begins with a command"
            for entry in entries:
                command = commands(entry)[0]
                yield Piece(page, "sh", command, entry.removeprefix(command).strip())
        elif language == "sh":
            yield from (Piece(page, "sh", command) for command in commands(text))
        else:
            yield Piece(page, language or "text", text)


PIECES = [piece for path in PAGES for piece in pieces_of(path)]


def pieces(way):
    return [piece for piece in PIECES if piece.way == way]


def shows(shown, output):
    """Whether these lines are in the output, in order. Durations and folders of evidence vary."""

    def words(text):
        # On a busy machine a short wait can be acted on as soon as it is named.
        text = re.sub(r"rankwarden: waiting, .*", "", text)
        text = re.sub(r"\S*/rankwarden/\S+/attempt-", "attempt-", text)
        text = re.sub(r"\b(\d[\d.]*(ms|s|m|h))+\b", "0s", text)
        return [line.split() for line in text.splitlines() if line.strip() not in ("", "...")]

    lines = iter(words(output))
    return all(line in lines for line in words(shown))


class Reader:
    """Someone who types the manual's commands in `folder`, with `rankwarden` on their PATH."""

    def __init__(self, folder, **env):
        self.folder = Path(folder)
        self.bin = self.folder / "bin"
        self.bin.mkdir()
        (self.bin / "rankwarden").symlink_to(os.environ["RANKWARDEN_BINARY"])
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "KUBE"))}
        self.env = inherited | {
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "HOME": str(folder),
            "GLOO_SOCKET_IFNAME": "lo",
            **env,
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def type(self, command, shown=""):
        """It must succeed, and print what is shown. A watch is ended once it has."""
        with tempfile.NamedTemporaryFile("a") as file:
            output = lambda: Path(file.name).read_text(errors="replace")
            shell = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", command],
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
            try:
                if "--watch" in command.split():
                    seen = lambda: "NAME" in output() and shows(shown, output())
                    wait_for(lambda: shell.poll() is not None or seen())
                    assert shell.poll() is None
                else:
                    assert shell.wait(PATIENCE) == 0
                    assert shows(shown, output())
            except (AssertionError, subprocess.TimeoutExpired) as error:
                raise AssertionError(f"$ {command}\n{output()}\nShown:\n{shown}") from error
            finally:
                if shell.poll() is None:
                    os.killpg(shell.pid, signal.SIGKILL)
                    shell.wait()
            return output()

"""What the end-to-end tests share: waiting for conditions, and running `rankwarden`."""

import importlib.util
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOBS = ROOT / "tests/jobs"
# Only a test that fails ever waits this long.
PATIENCE = int(os.environ.get("RANKWARDEN_PATIENCE", 180))


def wait_for(condition, what="the condition"):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"gave up waiting for {what}"
        # Asking an API server twenty times a second takes the CPU from what is waited for.
        time.sleep(min(max(waited / 10, 0.05), 0.4) if "IMAGES" in os.environ else 0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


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


def stat_fields(pid):
    """Those of /proc/PID/stat that follow the name, which can hold spaces. The state is first."""
    return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()


def compile_library(path, source, *flags):
    """Builds a shared library from a file of jobs/, or from C text. Returns its path."""
    text = (JOBS / source).read_text() if source.endswith(".c") else source
    command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *flags]
    subprocess.run(command, input=text, text=True, check=True)
    return str(path)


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
            "XDG_CONFIG_HOME": str(self.folder.parent / "config"),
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


def run_ranks(size, command, patience=PATIENCE):
    """Runs ranks without any launcher. All must succeed; returns what rank 0 printed."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    outs, errs = ([tempfile.TemporaryFile("w+") for _ in range(size)] for _ in range(2))
    places = [{"RANK": str(rank), "WORLD_SIZE": str(size)} for rank in range(size)]
    ranks = [
        subprocess.Popen(command, env=os.environ | job | place, stdout=out, stderr=err)
        for place, out, err in zip(places, outs, errs, strict=True)
    ]
    deadline = time.monotonic() + patience
    while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    for rank, *files in zip(ranks, outs, errs, strict=True):
        rank.kill()
        rank.wait()
        for file in files:
            file.seek(0)
    said = "".join(f"rank {rank}: {err.read()[-500:]}\n" for rank, err in enumerate(errs))
    assert codes == [0] * size, f"{said}{codes}"
    return outs[0].read()


def use_pytorchs_nccl():
    """Lets the programs that are started from now on find the NCCL of PyTorch's wheels."""
    (folder,) = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
    os.environ["LD_LIBRARY_PATH"] = f"{folder}/lib:{os.environ.get('LD_LIBRARY_PATH', '/lib')}"


def ddp(backend, fault, rank, *flags):
    """The arguments that run jobs/ddp.py on four ranks."""
    job = [JOBS / "ddp.py", backend, fault, rank]
    return ["run", "--nproc-per-node", 4, "--max-restarts", 3, *flags, *job]


# What each fault that comm-lib injects into its example must come to. Operation 50 lies between
# the checkpoints, and 90 after the last: a skip before a checkpoint would spoil it unnoticed.
INJECTED = {
    "delay=1s:rank=1,op=50": [],
    "crash:rank=3,op=50": [("crashed", [3], "restart")],
    "nan:rank=1,op=50": [("nan", [1], "restart")],
    "skip:rank=2,op=90": [("absent", [2], "restart")],
    "stall:rank=1,op=50,peer=2,step=0": [("link", [1, 2], "restart")],
}


def train_with(start, example, fault, **env):
    """Runs comm-lib's example to its end, and returns the run and its last line."""
    env |= {"RANKWARDEN_FAULT": fault and f"{fault},attempt=1", "TORCH_NCCL_NAN_CHECK": "1"}
    flags = ["--nproc-per-node", 4, "--max-restarts", 1, "--stall-timeout", "3s"]
    run = start("run", *flags, "--", *example, env=env).finish()
    assert run.err.count("injected the fault") == bool(fault), run.err
    return run, [line for line in run.out.splitlines() if line.startswith("step")][-1]


def place_of(fault, job="ddp.py"):
    """The file and line at which a job plants `fault`."""
    lines = (JOBS / job).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# marks: {fault}"))
    return f"{job}:{number} "


def counting_plugin(folder, version):
    """Builds jobs/counting_plugin.c, which NCCL also finds by the name `counting`."""
    library = Path(folder) / "libnccl-profiler-counting.so"
    return compile_library(library, "counting_plugin.c", f"-DVERSION={version}")

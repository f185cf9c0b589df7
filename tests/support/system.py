"""What the kernel tells of processes and ports."""

import socket
from pathlib import Path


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


def read(pid, name):
    """A file of /proc/PID. It is empty if the process has ended since it was listed."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def stat_fields(pid):
    """Those of /proc/PID/stat that follow the name, which can hold spaces. The state is first."""
    return read(pid, "stat").rpartition(")")[2].split()

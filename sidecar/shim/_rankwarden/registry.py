"""Registers ranks, so that the agent finds them whoever has started them.

A registration is a folder in `$RANKWARDEN_SHARED/ranks`, and beside it a record that stays locked
for as long as the rank lives. Events are appended to the record as lines of JSON, by the rank and
by its parent. `src/registry` reads them.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping

SHARED = "RANKWARDEN_SHARED"
# Set for the ranks that rankwarden starts itself. They need no registration.
PLANNED_WORLD_SIZE = "RANKWARDEN_PLANNED_WORLD_SIZE"
TIMEOUT_SECONDS = 10

_shared = ""
# In an attached pod, which has no launcher to ask: the folder of rankwarden's files.
_assets: str | None = None


def locate(assets: str | None) -> bool:
    """Returns whether this process or its children may become ranks."""
    global _shared, _assets
    if assets:
        # sshd clears the environment. A pod's two volumes are always side by side.
        os.environ.setdefault(SHARED, os.path.normpath(os.path.join(assets, "../../shared")))
    _shared, _assets = os.environ.get(SHARED, ""), assets
    return bool(_shared)


def accepts(world_size: int) -> bool:
    """A planned rank's children are the job's real ranks only if there are more of them."""
    planned = int(os.environ.get(PLANNED_WORLD_SIZE, 0))
    return bool(os.environ.get(SHARED)) and world_size > planned


def close() -> None:
    """From now on, whatever this process starts is its helper and no rank."""
    os.environ[SHARED] = ""


class Registration:
    """`pid` is 0 for a rank that is about to be started by this process."""

    def __init__(
        self,
        env: Mapping[str, str],
        rank: int,
        world_size: int,
        pid: int,
        by_torchrun: bool = False,
    ) -> None:
        import fcntl

        self.pid, self.numbers = pid, (rank, world_size)
        parent, port = os.getppid() if pid else os.getpid(), env.get("MASTER_PORT", "")
        self._start = dict(rank=rank, world_size=world_size, parent=parent, by_launcher=not pid)
        self._start["master_port"] = int(port) if port.isdigit() and int(port) < 1 << 16 else 0
        # The rank's own output pipes, by the inode of the shared pipe that each replaces.
        self._pipes: dict[int, int] = {}
        reply = self._ask(variables=dict(env), pid=pid, parent=parent, by_torchrun=by_torchrun)
        self.inspector: int = reply["inspector"] or 0
        self._variables: dict[str, str | None] = reply["variables"]
        self._record: int | None = os.open(reply["record"], os.O_WRONLY | os.O_APPEND)
        fcntl.lockf(self._record, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _ask(self, **request: Any) -> Any:
        import json
        import socket
        import subprocess

        line = json.dumps(request, ensure_ascii=False).encode(errors="replace") + b"\n"
        if _assets:
            binary = os.path.join(os.path.dirname(_assets), "rankwarden")
            command = [binary, "register", "--shared", _shared, "--assets", _assets]
            done = subprocess.run(command, input=line, capture_output=True, timeout=TIMEOUT_SECONDS)
            return json.loads(done.stdout)
        with socket.socket(socket.AF_UNIX) as launcher:
            launcher.settimeout(TIMEOUT_SECONDS)
            launcher.connect(os.path.join(_shared, "register.sock"))
            launcher.sendall(line)
            with launcher.makefile("rb") as answers:
                reply = json.loads(answers.readline())
            # The launcher keeps these paths valid until the connection closes.
            for shared, (path, inode) in reply["pipes"].items():
                if os.path.exists(path) and os.stat(path).st_ino == inode:
                    self._pipes[int(shared)] = os.open(path, os.O_WRONLY | os.O_NOCTTY)
        return reply

    def apply_to(self, env: Any) -> None:
        for name, value in self._variables.items():
            if value is None:
                env.pop(name, None)
            else:
                env[name] = value

    def pipe_for(self, descriptor: int) -> int | None:
        """The rank's own pipe, if `descriptor` leads to the one that the whole command shares."""
        try:
            return self._pipes.get(os.fstat(descriptor).st_ino)
        except OSError:
            return None

    def close_pipes(self) -> None:
        while self._pipes:
            os.close(self._pipes.popitem()[1])

    def note_start(self, pid: int, has_own_output: bool) -> None:
        self.note("started", pid=pid, has_own_output=has_own_output, **self._start)

    def note(self, event: str, **fields: Any) -> None:
        if self._record is not None:
            _append(self._record, event, fields)

    def release(self) -> None:
        record, self._record = self._record, None
        if record is not None:
            os.close(record)


def registered_pids() -> dict[int, str]:
    """The path of the latest record of each process that has registered itself."""
    folder = os.path.join(_shared, "ranks")
    records = (name for name in sorted(os.listdir(folder)) if name.endswith(".jsonl"))
    return {int(it[:-6].rpartition("-")[2]): os.path.join(folder, it) for it in records}


def note_about(pid: int, event: str, **fields: Any) -> None:
    """Adds to another process's record. Raises if it has none."""
    record = os.open(registered_pids()[pid], os.O_WRONLY | os.O_APPEND)
    try:
        _append(record, event, fields)
    finally:
        os.close(record)


def exit_of(returncode: int) -> dict[str, int]:
    return {"code": returncode} if returncode >= 0 else {"signal": -returncode}


def peek_returncode(pid: int) -> int | None:
    """That of a child that has ended and is not reaped yet. Reaping it is left to the job."""
    try:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _append(record: int, event: str, fields: dict[str, Any]) -> None:
    import json
    import time

    line = json.dumps({"event": event, "at": time.monotonic(), **fields}) + "\n"
    os.write(record, line.encode())

"""Runs inside a launcher that rankwarden has started, such as torchrun, and shows its ranks.

Such launchers start ranks with `subprocess.Popen`. A rank that has the numbers in `plan.json` gets
its own folder and output pipes. Whenever a rank starts, is signalled by its launcher or ends, all
that is known of it is appended to `ledger` as a line of JSON.

Nothing here may raise into the launcher, wait for rankwarden, or reap a process.
"""

from __future__ import annotations

import atexit
import functools
import json
import os
import stat
import subprocess
import sys
import threading
import time
from typing import Any, Callable

from .hooks import quietly

POLL_SECONDS = 0.05
TAIL_BYTES = 64 << 10
TORCHRUN = "torch.distributed.elastic.multiprocessing.subprocess_handler"
# What these start is a rank even if it has the launcher's own RANK, as the only one of a pod does.
STARTERS = (TORCHRUN, "deepspeed.launcher.launch:", "accelerate.commands.launch:simple_launcher")


def follow_plan(folder: str) -> None:
    install(lambda process, options: _Planned(folder, process, options))


def install(prepare: Callable[[Any, dict[str, Any]], Rank]) -> None:
    """`prepare` is called for each rank that is about to be started."""
    ledger = _Ledger()
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_watch(process: Any, *args: Any, **options: Any) -> None:
        rank = None
        try:
            if len(args) <= 1 and _starts_rank(options.get("env")):
                rank = prepare(process, options)
        except Exception:  # the rank runs unwatched
            pass
        if rank is None:
            return start(process, *args, **options)
        try:
            start(process, *args, **rank.options)
        finally:
            quietly(rank.close_pipes)
        quietly(lambda: ledger.add(rank))

    subprocess.Popen.__init__ = start_and_watch  # type: ignore[method-assign,assignment]


def _starts_rank(env: Any) -> bool:
    if env is None:
        return False
    if "WORLD_SIZE" in env and env.get("RANK") not in (None, os.environ.get("RANK")):
        return True
    return _is_called_by(*STARTERS)


def _is_called_by(*names: str) -> bool:
    frame: Any = sys._getframe()
    while frame is not None:
        module = getattr(frame.f_globals.get("__spec__"), "name", "")
        if f"{module}:{frame.f_code.co_name}".startswith(names):
            return True
        frame = frame.f_back
    return False


class Rank:
    def __init__(self, process: Any, options: dict[str, Any], env: dict[str, str]) -> None:
        self.process = process
        self.options = dict(options, env=env)
        rank, world_size = int(env.get("RANK", 0)), int(env.get("WORLD_SIZE", 1))
        self.entry: dict[str, Any] = {"rank": rank, "world_size": world_size, "signals": []}
        self._pipes: list[int] = []
        self._log: str | None = None

    def record(self, entry: bytes) -> None:
        raise NotImplementedError

    def note_log(self, target: Any) -> None:
        """Takes what the rank's standard error goes to."""
        if stat.S_ISREG(os.fstat(target.fileno()).st_mode):
            self._log = os.path.abspath(target.name)
            self.entry["heard"] = True

    def close_pipes(self) -> None:
        for pipe in self._pipes:
            os.close(pipe)

    def has_ended(self) -> bool:
        code = self.process.returncode
        if code is None:
            try:
                ended = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:  # just reaped, so its code is there next time
                return False
            if ended is None:
                return False
            code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        self.entry["exit"] = {"code": code} if code >= 0 else {"signal": -code}
        if code:
            quietly(self._read_log)
        return True

    def _read_log(self) -> None:
        if self._log:
            with open(self._log, "rb") as file:
                start = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
                text = file.read(TAIL_BYTES).decode(errors="replace")
            # Half a secret would not be recognised.
            self.entry["output"] = text.split(None, 1)[-1] if start else text


class _Planned(Rank):
    def __init__(self, folder: str, process: Any, options: dict[str, Any]) -> None:
        with open(os.path.join(folder, "plan.json"), "rb") as file:
            plan = json.load(file)
        env = {k: v for k, v in options["env"].items() if k not in plan["not_for_ranks"]}
        super().__init__(process, options, env)
        self._ledger = os.path.join(folder, "ledger")
        fits = self.entry["world_size"] == plan["world_size"]
        seat = plan["ranks"].get(str(self.entry["rank"])) if fits else None
        self.entry["watched"] = seat is not None
        # torchrun sets these from its own counts, which begin again in each attempt.
        if _is_called_by(TORCHRUN):
            self.entry["max_restarts"] = int(env["TORCHELASTIC_MAX_RESTARTS"])
            restarts = int(env["TORCHELASTIC_RESTART_COUNT"]) + plan["restarts"]
            env["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
        if seat is not None:
            ours = os.path.dirname(folder)
            for name, path in seat["files"].items():
                if not env.get(name) or env[name].startswith(ours):
                    env[name] = path
            quietly(lambda: self._connect(seat["pipes"], "stdout", 1))
            quietly(lambda: self._connect(seat["pipes"], "stderr", 2))

    def _connect(self, pipes: dict[str, Any], stream: str, inherited: int) -> None:
        """Output that would go to the launcher's pipe gets the rank's. Any other is left alone."""
        target = self.options.get(stream)
        if target is not None:
            if stream == "stderr":
                self.note_log(target)
            return
        shared = os.fstat(inherited)
        if stat.S_ISFIFO(shared.st_mode) or os.isatty(inherited):
            path, inode = pipes[str(shared.st_ino)]
            if os.stat(path).st_ino == inode:
                self._pipes.append(os.open(path, os.O_WRONLY | os.O_NOCTTY))
                self.options[stream] = self._pipes[-1]
                self.entry["heard"] = stream == "stderr"

    def record(self, entry: bytes) -> None:
        with open(self._ledger, "ab", buffering=0) as file:
            file.write(entry + b"\n")


class _Ledger:
    def __init__(self) -> None:
        self._running: list[Rank] = []
        self._pid = 0
        # Signal handlers signal ranks too.
        self._lock = threading.RLock()

    def add(self, rank: Rank) -> None:
        if not self._pid:
            self._pid = os.getpid()
            sys.addaudithook(self._audit)
            atexit.register(quietly, self._note_exits)
            threading.Thread(target=self._run, name="rankwarden", daemon=True).start()
        if os.getpid() == self._pid:
            with self._lock:
                self._running.append(rank)
                self._write(rank)

    def _run(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            quietly(self._note_exits)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.kill", "os.killpg") and os.getpid() == self._pid:
            quietly(lambda: self._note_signal(abs(args[0]), int(args[1])))

    def _note_signal(self, pid: int, signal: int) -> None:
        """Runs before the signal is sent, so a rank that has ended by then did so by itself."""
        with self._lock:
            self._note_exits()
            for rank in self._running:
                sent = rank.entry["signals"]
                if rank.process.pid == pid and signal and signal not in dict(sent):
                    sent.append((signal, time.monotonic()))
                    self._write(rank)

    def _note_exits(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                for rank in [rank for rank in self._running if rank.has_ended()]:
                    self._running.remove(rank)
                    self._write(rank)

    def _write(self, rank: Rank) -> None:
        rank.record(json.dumps(dict(rank.entry, pid=rank.process.pid)).encode())

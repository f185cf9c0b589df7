"""Runs inside a launcher such as torchrun, and registers each rank that it starts.

Such launchers start ranks with `subprocess.Popen`, and give them `RANK` and `WORLD_SIZE`. The
launcher keeps their records, and notes in them the signals that it sends and each rank's exit.
"""

from __future__ import annotations

import os
import sys

from . import registry
from .hooks import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# In a rank that a launcher has registered: the launcher's process id, and the inspector's.
REGISTERED_BY = "RANKWARDEN_REGISTERED_BY"
POLL_SECONDS = 0.05
TAIL_BYTES = 64 << 10
TORCHRUN = "torch.distributed.elastic.multiprocessing.subprocess_handler"
# What these start is a rank even if it has the launcher's own RANK, as the only one of a pod does.
STARTERS = (TORCHRUN, "deepspeed.launcher.launch:", "accelerate.commands.launch:simple_launcher")


def watch_popen(subprocess: Any) -> None:
    import functools

    running = _RunningRanks()
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_register(process: Any, *args: Any, **options: Any) -> None:
        rank = None
        try:
            if len(args) <= 1 and _starts_rank(options.get("env")):
                rank = _Rank(process, options)
        except Exception:  # the rank runs unwatched
            pass
        if rank is None:
            start(process, *args, **options)
            return
        try:
            start(process, *args, **rank.options)
        finally:
            quietly(rank.registration.close_pipes)
        quietly(lambda: running.add(rank))

    subprocess.Popen.__init__ = start_and_register


def _starts_rank(env: Any) -> bool:
    if env is None or "RANK" not in env or not registry.accepts(int(env["WORLD_SIZE"])):
        return False
    return env["RANK"] != os.environ.get("RANK") or _is_called_by(*STARTERS)


def _is_called_by(*names: str) -> bool:
    frame: Any = sys._getframe()
    while frame is not None:
        module = getattr(frame.f_globals.get("__spec__"), "name", "")
        if f"{module}:{frame.f_code.co_name}".startswith(names):
            return True
        frame = frame.f_back
    return False


class _Rank:
    def __init__(self, process: Any, options: dict[str, Any]) -> None:
        env = dict(options["env"])
        self.process = process
        self.options = dict(options, env=env)
        self.signals: set[int] = set()
        self._log: str | None = None
        rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        self.registration = registry.Registration(env, rank, world_size, 0, _is_called_by(TORCHRUN))
        self.registration.apply_to(env)
        env[registry.SHARED] = ""
        env[REGISTERED_BY] = f"{os.getpid()} {self.registration.inspector}"
        self._has_own_output = False
        quietly(self._connect_output)

    def _connect_output(self) -> None:
        """Output that the launcher has redirected is left alone."""
        if self.options.get("stdout") is None:
            self.options["stdout"] = self.registration.pipe_for(1)
        errors = self.options.get("stderr")
        if errors is None:
            self.options["stderr"] = self.registration.pipe_for(2)
            self._has_own_output = self.options["stderr"] is not None
        elif os.path.isfile(f"/proc/self/fd/{errors.fileno()}"):
            self._log = os.path.abspath(errors.name)
            self._has_own_output = True

    def note_start(self) -> None:
        self.registration.note_start(self.process.pid, self._has_own_output)

    def note_exit(self) -> bool:
        """Returns whether it has ended. One that is being reaped has its code the next time."""
        code = self.process.returncode
        if code is None:
            code = registry.peek_returncode(self.process.pid)
        if code is None:
            return False
        output = self._read_log() if code else None
        quietly(
            lambda: self.registration.note("exited", exit=registry.exit_of(code), output=output)
        )
        self.registration.release()
        return True

    def _read_log(self) -> str | None:
        try:
            with open(self._log or "", "rb") as file:
                start = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
                text = file.read(TAIL_BYTES).decode(errors="replace")
        except OSError:
            return None
        # Half a secret would not be recognised.
        return "".join(text.split(None, 1)[-1:]) if start else text


class _RunningRanks:
    def __init__(self) -> None:
        self._ranks: list[_Rank] = []
        self._pid = 0

    def add(self, rank: _Rank) -> None:
        import atexit
        import threading

        if not self._pid:
            self._pid = os.getpid()
            # Signal handlers signal ranks too.
            self._lock = threading.RLock()
            sys.addaudithook(self._audit)
            atexit.register(quietly, self._note_exits)
            threading.Thread(target=self._run, name="rankwarden", daemon=True).start()
        if os.getpid() == self._pid:
            with self._lock:
                self._ranks.append(rank)
                rank.note_start()

    def _run(self) -> None:
        from time import sleep

        while True:
            sleep(POLL_SECONDS)
            quietly(self._note_exits)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.kill", "os.killpg") and os.getpid() == self._pid:
            quietly(lambda: self._note_signal(abs(args[0]), int(args[1])))

    def _note_signal(self, pid: int, signal: int) -> None:
        """Runs before the signal is sent, so a rank that has ended by then did so by itself."""
        with self._lock:
            self._note_exits()
            for rank in self._ranks:
                if rank.process.pid == pid and signal and signal not in rank.signals:
                    rank.signals.add(signal)
                    rank.registration.note("signalled", signal=signal)

    def _note_exits(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._ranks = [rank for rank in self._ranks if not rank.note_exit()]

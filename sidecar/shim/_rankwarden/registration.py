"""Finds the ranks of a pod that has no launcher of ours, and gives each a seat.

A seat is a folder that `rankwarden seat` makes. Its `seat.json` says whose it is and how that rank
has ended, and its file `held` stays locked for as long as the rank lives. A launcher such as
torchrun keeps the seats of the ranks that it starts. Any other process takes a seat when it joins a
job of several, and keeps it itself.

Nothing here may raise into the job. Every Python of the container runs it, so it imports little.
"""

from __future__ import annotations

import atexit
import os
import sys

from . import ending, monitor
from . import rank as rank_hooks
from .errors import describe, uncaught_exception
from .files import RANK_DIR, replace
from .groups import watch_groups
from .hooks import C10D, after_import, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping, NoReturn

SHARED = "RANKWARDEN_SHARED"
# In a rank that a launcher has seated: that launcher's process id, and the lookout's.
SEATED_BY = "RANKWARDEN_SEATED_BY"
SEAT_SECONDS = 10
PR_SET_PTRACER = 0x59616D61

_assets = ""
_own: _Seat | None = None


def install(here: str) -> None:
    global _assets
    _assets = os.path.dirname(here)
    # The program sees the variable as it was. The next Python gets the shim anew.
    first, _, theirs = os.environ.get("PYTHONPATH", "").partition(":")
    if first == here and theirs:
        os.environ["PYTHONPATH"] = theirs
    elif first == here:
        del os.environ["PYTHONPATH"]
    if SHARED in os.environ:
        after_import("subprocess", _watch_launcher)
        after_import("multiprocessing.process", _watch_children)
        after_import(C10D, _watch_pytorch)
        after_import("jax._src.distributed", _watch_jax)
        return
    rank_hooks.install()
    launcher, _, lookout = os.environ.get(SEATED_BY, "").partition(" ")
    if lookout:
        after_import(C10D, lambda _: _let_read(int(lookout)))
    if launcher == str(os.getppid()):
        _follow_end()


class _Seat:
    def __init__(self, env: Mapping[str, str]) -> None:
        import fcntl
        import json
        import subprocess

        binary = os.path.join(os.path.dirname(_assets), "rankwarden")
        # With `env` as an argument, this would be taken for the start of a rank.
        made = subprocess.run(
            [binary, "seat", "--shared", os.environ[SHARED], "--assets", _assets],
            input=json.dumps(dict(env), ensure_ascii=False).encode(errors="replace"),
            capture_output=True,
            timeout=SEAT_SECONDS,
        )
        answer = json.loads(made.stdout)
        self.variables: dict[str, str] = answer["variables"]
        self.lookout: int = answer["inspector"] or 0
        self.entry: dict[str, Any] = {}
        port = env.get("MASTER_PORT", "")
        self.master_port = int(port) if port.isdigit() and int(port) < 1 << 16 else 0
        self._folder = self.variables[RANK_DIR]
        self._held: int | None = os.open(os.path.join(self._folder, "held"), os.O_WRONLY)
        fcntl.lockf(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def record(self, entry: bytes) -> None:
        path = os.path.join(self._folder, "seat.json")
        replace(path, entry)
        os.chmod(path, 0o644)

    def leave(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            os.close(held)


def _watch_launcher(_: Any) -> None:
    from . import children as inner

    class Seated(inner.Rank):
        def __init__(self, process: Any, options: dict[str, Any]) -> None:
            env = dict(options["env"])
            if not {"RANK", "WORLD_SIZE"} <= env.keys():
                raise LookupError("it will take a seat itself, if it is a rank")
            super().__init__(process, options, env)
            self._seat = _Seat(env)
            env.update(self._seat.variables)
            env[SEATED_BY] = f"{os.getpid()} {self._seat.lookout}"
            env.pop(SHARED, None)
            self.entry.update(parent=os.getpid(), master_port=self._seat.master_port)
            quietly(lambda: self.note_log(options["stderr"]))

        def record(self, entry: bytes) -> None:
            self._seat.record(entry)
            if "exit" in self.entry:
                self._seat.leave()

    inner.install(Seated)


def _watch_children(processes: Any) -> None:
    """multiprocessing catches the exception that ends a child, so it never counts as uncaught."""
    run = processes.BaseProcess.run

    def note(error: Exception) -> None:
        if _own is not None and _own.entry["pid"] == os.getpid():
            monitor.current().last_error = describe(error)

    def run_and_tell(process: Any) -> Any:
        try:
            return run(process)
        except Exception:
            quietly(lambda: note(sys.exc_info()[1]))  # type: ignore[arg-type]
            raise

    processes.BaseProcess.run = run_and_tell


def _watch_pytorch(c10d: Any) -> None:
    import functools

    watch_groups(c10d)
    make = c10d._new_process_group_helper

    # NCCL may load its plugin before the group is registered, but not before this call.
    @functools.wraps(make)
    def sit_and_make(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("group_desc") == "default_pg" and len(args) > 3 and args[3] != "fake":
            quietly(lambda: _sit(args[1], args[0]))
        return make(*args, **kwargs)

    c10d._new_process_group_helper = sit_and_make


def _watch_jax(distributed: Any) -> None:
    import functools

    initialize = distributed.State.initialize

    @functools.wraps(initialize)
    def initialize_and_sit(state: Any, *args: Any, **kwargs: Any) -> Any:
        result = initialize(state, *args, **kwargs)
        quietly(lambda: _sit(state.process_id, state.num_processes))
        return result

    distributed.State.initialize = initialize_and_sit


def _sit(rank: int, world_size: int) -> None:
    global _own
    place = {"rank": rank, "world_size": world_size, "pid": os.getpid()}
    if _own is not None and _own.entry["pid"] == os.getpid():
        # Under other numbers than its seat's, it would be named wrongly.
        if not place.items() <= _own.entry.items():
            _own.leave()
        return
    # Its parent's folder is not its own.
    os.environ.pop(RANK_DIR, None)
    if world_size < 2:
        return
    seat = _Seat(os.environ)
    seat.entry = dict(place, parent=os.getppid(), master_port=seat.master_port)
    _own = seat
    _record()
    os.environ.update(seat.variables)
    rank_hooks.watch_process()
    _follow_end()
    quietly(lambda: _let_read(seat.lookout))


def _record(**news: Any) -> None:
    import json

    if _own is not None and _own.entry["pid"] == os.getpid():
        _own.entry.update(news)
        _own.record(json.dumps(_own.entry).encode())


def _follow_end() -> None:
    """Nobody reads this rank's output, and perhaps nobody its exit code. So it speaks itself."""
    pid, leave, leave_at_once = os.getpid(), sys.exit, os._exit
    watcher = monitor.current()

    def note_exit(status: object) -> None:
        if os.getpid() == pid and ending.is_main_thread():
            code = 0 if status is None else status & 255 if isinstance(status, int) else 1
            error = sys.exc_info()[1]
            if not code:
                watcher.last_error = None
            elif isinstance(error, Exception):
                watcher.last_error = describe(error)
            _record(exit={"code": code})

    def exit(status: Any = None, /) -> NoReturn:
        quietly(lambda: note_exit(status))
        leave(status)

    def exit_at_once(status: int) -> NoReturn:
        if os.getpid() == pid:
            quietly(lambda: _record(exit={"code": status & 255}))
        leave_at_once(status)

    def note_end() -> None:
        if uncaught_exception() is not None:
            _record(exit={"code": 1})
        elif watcher.has_ended_well:
            _record(exit={"code": 0})

    exit.__doc__, exit.__module__, exit.__qualname__ = leave.__doc__, "sys", "exit"
    sys.exit = exit
    if _own is not None:
        # A process that multiprocessing has forked ends this way.
        os._exit = exit_at_once
    atexit.register(quietly, note_end)


def _let_read(lookout: int) -> None:
    """Under Yama, only a process's ancestors may read its stack, unless it names another."""
    import ctypes

    if lookout and os.path.exists("/proc/sys/kernel/yama"):
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(lookout), 0, 0, 0)

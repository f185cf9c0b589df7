"""Shows the agent what no health page can: PyTorch's Gloo groups, timeouts and exceptions.

Once PyTorch has made a process group, it keeps two files in the rank's folder:

- `PID.python`: the groups and their timeouts, a count of collectives, the exception and how far the
  process has come in leaving. Its modification time is a heartbeat, which stops while another
  thread holds the GIL.
- `PID.flight`: Gloo's flight recorder. A dump holds the GIL for tens of milliseconds, so one is
  taken only when no Gloo collective has begun or ended for some seconds, and at exit.

Nothing here may raise into the job. It runs on Python 3.8 and later, and imports little until
PyTorch is in use, because every Python process that a rank starts runs it too.
"""

from __future__ import annotations

import os
import sys
from time import sleep

import _rankwarden_ending as ending
import _rankwarden_marks as marks
from _rankwarden_probe import MainThreadProbe
from _rankwarden_timeouts import Timeouts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import timedelta
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Sequence

VERSION = 1
C10D = "torch.distributed.distributed_c10d"
RANK_DIR = "RANKWARDEN_RANK_DIR"
TICK_SECONDS = 0.25
TICKS_BEFORE_DUMP = 12
TICKS_BEFORE_STUCK = 6
TICKS_BETWEEN_CHECKS = 4
MAX_FRAMES = 64
MAX_CAUSES = 8
MAX_ERROR_CHARACTERS = 8192

_watchers: dict[int, _Watcher] = {}


def install() -> None:
    if os.environ.get(RANK_DIR):
        after_import(C10D, watch_groups)
        watch_process()


def watch_process() -> None:
    import atexit

    ending.install()
    after_import("pdb", marks.watch_pdb)
    for debugger in marks.DEBUGGERS:
        after_import(debugger, lambda _: marks.note_debugger(True))
    # Exit handlers run last to first.
    atexit.register(quietly, lambda: _watchers[os.getpid()].note_handlers_done())
    atexit.register(quietly, marks.note_writes)


def after_import(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, action))


class _ImportHook:
    """Leaves finding and loading to the other finders, and acts once one module has loaded."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        try:
            # Other hooks that delegate, as this one does, must not come back here.
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            specs = (finder.find_spec(name, path, target) for finder in later)
            spec = next((spec for spec in specs if spec), None)
        except Exception:  # Python asks the other finders itself, and the job goes on unwatched
            return None
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module"):
            return spec
        load = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:
                quietly(lambda: self._action(module))

        quietly(lambda: setattr(loader, "exec_module", exec_module))
        return spec


def watch_groups(c10d: Any) -> None:
    import functools

    register, destroy = c10d._register_process_group, c10d.destroy_process_group

    def add(name: str, group: Any) -> None:
        watcher().add(name, group, c10d._world.pg_backend_config.get(group, ""))

    def register_and_watch(name: str, group: Any, *args: Any, **kwargs: Any) -> Any:
        result = register(name, group, *args, **kwargs)
        quietly(lambda: add(name, group))
        return result

    def note_destroying(caller: Any, group: Any = None) -> None:
        if group is None or group is c10d.GroupMember.WORLD:
            _watchers[os.getpid()].note_destroying(caller)

    @functools.wraps(destroy)
    def destroy_and_tell(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        quietly(lambda: note_destroying(caller, *args, **kwargs))
        try:
            return destroy(*args, **kwargs)
        finally:
            quietly(lambda: note_destroying(None))

    c10d._register_process_group = register_and_watch
    c10d.destroy_process_group = destroy_and_tell
    _before(
        c10d, "_new_process_group_helper", lambda *_, **it: watcher().note_timeout(it["timeout"])
    )
    _before(
        c10d,
        "_add_ephemeral_timeout_for_all_pgs",
        lambda timeout: watcher().timeouts.extend(timeout),
    )


def _before(module: Any, name: str, action: Callable[..., None]) -> None:
    """Has each call of a function, if this version has it, call `action` first."""
    import functools

    function: Any = getattr(module, name, None)

    def act_and_call(*args: Any, **kwargs: Any) -> Any:
        quietly(lambda: action(*args, **kwargs))
        return function(*args, **kwargs)

    if function:
        setattr(module, name, functools.wraps(function)(act_and_call))


def watcher() -> _Watcher:
    pid = os.getpid()  # a forked child has its parent's watcher, but not its thread
    if pid not in _watchers:
        _watchers[pid] = _Watcher(os.environ[RANK_DIR])
    return _watchers[pid]


class _Watcher:
    def __init__(self, folder: str) -> None:
        import atexit
        import threading

        self._pid = os.getpid()
        self._stem = os.path.join(folder, str(self._pid))
        self._groups: dict[str, dict[str, Any]] = {}
        self._state: dict[str, Any] = {"version": VERSION, "pid": self._pid}
        self._state.update(changes=0, dumped=False)
        self.timeouts = Timeouts()
        self._probe: MainThreadProbe | None = None
        self._worlds = 0
        self._status = b""
        self.has_ended_well = False
        # The error that the program was handling when it chose to exit, where that is looked for.
        self.last_words: dict[str, Any] | None = None
        # A signal handler may destroy the groups.
        self._lock = threading.RLock()
        self._exiting = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rankwarden", daemon=True)
        atexit.register(quietly, self._exit)
        ending.follow()
        # Exit handlers wait for the program's other threads, which may never end. This is called
        # before that wait.
        wait_for_threads = threading._shutdown  # type: ignore[attr-defined]

        def note_end_and_wait() -> None:
            quietly(self._note_end)
            wait_for_threads()

        threading._shutdown = note_end_and_wait  # type: ignore[attr-defined]

    def add(self, name: str, group: Any, backends: str) -> None:
        import threading

        import torch

        recorder = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
        # Some versions register a group before they note its backends.
        is_gloo = "gloo" in backends if backends else _has_gloo(group)
        description = getattr(group, "group_desc", "")
        with self._lock:
            if description == "default_pg":
                self._begin_world()
            if recorder and is_gloo and _recorder_is_on():
                self._dump: Callable[..., bytes] = recorder
                # A name that comes back belongs to a new group, whose numbers start again, while
                # the ring still holds the old one's. The two cannot be told apart.
                self._groups[name] = {
                    "name": name,
                    "description": description,
                    "size": group.size(),
                    "rank": group.rank(),
                    "reused": name in self._groups,
                }
            quietly(lambda: self.timeouts.add(group))
            self._state.update(self.timeouts.read(), thread=threading.get_native_id())
            quietly(self._save)
        if self._thread.ident is None:
            quietly(marks.count_writes_from_now)
            self._thread.start()

    def note_timeout(self, timeout: timedelta) -> None:
        with self._lock:
            self.timeouts.note_given(timeout)
            self._state.update(self.timeouts.read())
            self._save()

    def _begin_world(self) -> None:
        """After `destroy_process_group`, names and numbers start again, but the ring goes on."""
        import json

        self._worlds += 1
        entries = json.loads(self._dump()).get("entries") if self._groups else None
        if entries:
            self._state["first_record"] = entries[-1]["record_id"] + 1
        self._state.update(world=self._worlds, dumped=False)
        self._groups.clear()
        self.timeouts.forget_groups()
        self._status = b""

    def _run(self) -> None:
        # The launcher does not count the work of a thread with this name as the rank's.
        name_thread("rankwarden")
        self._ticks = self._still = self._main_still = 0
        while True:
            # A timed wait for a lock can go by the wall clock, which may be set back.
            sleep(TICK_SECONDS)
            with self._lock:
                if self._exiting.is_set():
                    return
                quietly(self._tick)

    def _tick(self) -> None:
        before = dict(self._state)
        self._ticks += 1
        if self._groups:
            self._still = 0 if self._poll() else self._still + 1
            if self._still >= TICKS_BEFORE_DUMP and not self._state["dumped"]:
                self._save_dump()
        quietly(self._probe_main_thread)
        if self._ticks % TICKS_BETWEEN_CHECKS == 0:
            quietly(marks.note_writes)
            self._state.update(self.timeouts.read())
        try:
            os.utime(self._stem + ".python")
        except FileNotFoundError:  # a cleaner of temporary files has removed it, and the dump
            self._state["dumped"], before = False, {}
        if self._state != before:
            self._save()

    def _probe_main_thread(self) -> None:
        if sys.modules["torch"].cuda.is_initialized():
            self._probe = self._probe or MainThreadProbe()
            self._main_still = 0 if self._probe.has_run() else self._main_still + 1
            self._state["in_one_call"] = self._main_still >= TICKS_BEFORE_STUCK

    def _poll(self) -> bool:
        """Whether a collective began or ended. Without entries, a dump takes microseconds."""
        import json

        status = self._dump(False, False)
        if status == self._status:
            return False
        self._status = status
        groups = json.loads(status).get("pg_status", {}).values()
        operations = sum(max(0, int(group["last_enqueued_collective"])) for group in groups)
        self._state.update(changes=self._state["changes"] + 1, operations=operations, dumped=False)
        return True

    def _save_dump(self) -> None:
        replace(self._stem + ".flight", self._dump())
        self._state["dumped"] = True

    def _save(self) -> None:
        import json

        state = dict(self._state, groups=list(self._groups.values()))
        replace(self._stem + ".python", json.dumps(state).encode())

    def note_destroying(self, caller: Any) -> None:
        """`caller` is the frame that destroys all groups, or None once that call has ended."""
        error = sys.exc_info()[1]
        is_well = error is None or (isinstance(error, SystemExit) and ending.is_success(error.code))
        if not ending.is_main_thread():
            return
        if "ended_at" in self._state:
            self._note_leaving(self.has_ended_well, "teardown" if caller else "exiting")
        elif caller:
            self._note_leaving(is_well, "teardown" if ending.is_last_call(caller) else "destroying")
        else:
            self._note_leaving(True, None)

    def note_handlers_done(self) -> None:
        self._note_leaving(self.has_ended_well, "teardown")

    def _note_leaving(self, is_well: bool, stage: str | None) -> None:
        """A rank that cleans up after an error is not on its way to a good end."""
        with self._lock:
            self._state["leaving"] = stage if is_well else None
            self._save()

    def _note_end(self) -> None:
        import time

        if "ended_at" in self._state:
            return
        quietly(marks.note_writes)
        self.has_ended_well = ending.has_ended_well()
        if os.getpid() == self._pid:
            with self._lock:
                self._state["leaving"] = "exiting" if self.has_ended_well else None
                self._state.update(ended_at=time.monotonic(), exception=self._exception())
                self._save()

    def _exception(self) -> dict[str, Any] | None:
        error = uncaught_exception()
        return self.last_words if error is None else describe(error)

    def _exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self._exiting.set()
        # The thread must not be inside PyTorch when the interpreter ends.
        if self._lock.acquire(timeout=2):
            self._lock.release()
        self._state.update(exiting=True, exception=self._exception())
        if self._groups:
            quietly(self._poll)
            quietly(self._save_dump)
        self._save()


def _has_gloo(group: Any) -> bool:
    import torch

    try:
        return "gloo" in group._get_backend(torch.device("cpu")).name()
    except RuntimeError:
        return False


def _recorder_is_on() -> bool:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    return size is not None and int(size) > 0


def uncaught_exception() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    # Tools such as pytest set last_value too. Only the interpreter's own reaches the top frame.
    top = None if error is None else error.__traceback__
    return error if top and top.tb_frame.f_back is None else None


def describe(outermost: BaseException) -> dict[str, Any]:
    import traceback

    error: BaseException | None = outermost
    # A program may have wrapped the error that shows it to be a victim.
    causes: list[str] = []
    while error is not None and len(causes) < MAX_CAUSES:
        causes.append(f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS])
        error = error.__cause__ or error.__context__
    text = "\n".join(causes)
    frames = [
        {"file": _text(f.f_code.co_filename), "line": line or 0, "function": f.f_code.co_name}
        for f, line in traceback.walk_tb(outermost.__traceback__)
        if not f.f_globals.get("__name__", "").startswith("_rankwarden_")
    ]
    return {"text": _text(text), "frames": frames[::-1][:MAX_FRAMES]}


def _text(text: str) -> str:
    """Replaces the lone surrogates that undecodable file names leave, which JSON cannot carry."""
    return text.encode(errors="replace").decode()


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)


def name_thread(name: str) -> None:
    quietly(lambda: _write("/proc/thread-self/comm", name.encode()))


def replace(path: str, data: bytes) -> None:
    _write(path + ".new", data)
    os.replace(path + ".new", path)


def quietly(action: Callable[[], object]) -> None:
    try:  # noqa: SIM105
        action()
    except Exception:
        pass

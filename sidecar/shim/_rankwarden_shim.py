"""Shows the agent what no health page can: PyTorch's groups, timeouts and exceptions, and the GPU.

Once PyTorch has made a process group, it keeps these files in the rank's folder:

- `PID.python`: the groups and their timeouts, a count of collectives, the state of the GPU, the
  exception and how far the process has come in leaving. Its modification time is a heartbeat, which
  stops while another thread holds the GIL.
- `PID.gloo.flight`, `PID.nccl.flight`: a flight recorder in a pause. NCCL's is read only where the
  plugin keeps no page.
- When the agent makes the file `dump-request`: each recorder with its stacks, as a pickle. NCCL's
  gets the name that the request holds, and Gloo's that name after `gloo_`.

Nothing here may raise into the job. It runs on Python 3.8 and later, and imports little until
PyTorch is in use, because every Python process that a rank starts runs it too.
"""

from __future__ import annotations

import os
import sys
from time import sleep

import _rankwarden_ending as ending
import _rankwarden_errors as errors
import _rankwarden_exchanges as exchanges
import _rankwarden_gpu as gpu
import _rankwarden_marks as marks
import _rankwarden_recorder as recorder
from _rankwarden_probe import MainThreadProbe
from _rankwarden_timeouts import Timeouts, backends_of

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
TICKS_BEFORE_STUCK = 6
TICKS_BETWEEN_CHECKS = 4
DUMP_REQUEST = "dump-request"
SERVERS = ("vllm", "sglang", "tensorrt_llm")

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
    # Kernel events add a host callback to each NCCL launch in a CUDA graph, which servers rely on.
    for server in SERVERS:
        after_import(server, _prefer_light_level)
    # Exit handlers run last to first.
    atexit.register(quietly, lambda: _watchers[os.getpid()].note_handlers_done())
    atexit.register(quietly, marks.note_writes)


def _prefer_light_level(_: Any) -> None:
    os.environ.setdefault("RANKWARDEN_WATCH_LEVEL", "light")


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

    def register_and_watch(name: str, group: Any, *args: Any, **kwargs: Any) -> Any:
        result = register(name, group, *args, **kwargs)
        quietly(lambda: watcher().add(name, group))
        return result

    def note_destroying(caller: Any, group: Any = None) -> None:
        if group is None or group is c10d.GroupMember.WORLD:
            _watchers[os.getpid()].note_destroying(caller)

    @functools.wraps(destroy)
    def destroy_and_tell(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        quietly(lambda: _watchers[os.getpid()].note_group_ending())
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
    _before(c10d, "_abort_process_group", lambda *_, **__: watcher().note_group_ending())
    # There, a batch of sends uses up a number of the group's collectives, on its own ranks only.
    if recorder.torch_is_before(2, 6):
        _before(
            c10d,
            "_coalescing_manager",
            lambda group=None, *_, **__: watcher().distrust(group or c10d.GroupMember.WORLD),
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

        quietly(recorder.switch_on)
        self._pid = os.getpid()
        self._stem = os.path.join(folder, str(self._pid))
        self._folder = folder
        # By their kind: gloo or nccl.
        self._recorders: dict[str, recorder.Recorder] = {}
        self._has_page = False
        self._state: dict[str, Any] = {"version": VERSION, "pid": self._pid}
        self.timeouts = Timeouts()
        self._probe: MainThreadProbe | None = None
        self._gpu_probe: gpu.GpuProbe | None = None
        self._saved = b""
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

    def add(self, name: str, group: Any) -> None:
        import threading

        with self._lock:
            if getattr(group, "group_desc", "") == "default_pg":
                self._begin_world()
            quietly(lambda: self._add_to_recorders(name, group))
            quietly(lambda: self.timeouts.add(group))
            self._state.update(self.timeouts.read(), thread=threading.get_native_id())
            quietly(self._save)
        if self._thread.ident is None:
            quietly(marks.count_writes_from_now)
            self._thread.start()

    def _add_to_recorders(self, name: str, group: Any) -> None:
        import torch

        found = (recorder.find(backend) for backend in backends_of(group))
        for kind, dumps in {it[0]: it[1:] for it in found if it}.items():
            self._recorders.setdefault(kind, recorder.Recorder(*dumps)).add(name, group)
            if kind == "gloo":
                exchanges.install(torch._C._distributed_c10d.ProcessGroup)

    def distrust(self, group: Any) -> None:
        self._recorders["nccl"].groups[group.group_name]["is_unreliable"] = True

    def note_timeout(self, timeout: timedelta) -> None:
        with self._lock:
            self.timeouts.note_given(timeout)
            self._state.update(self.timeouts.read())
            self._save()

    def _begin_world(self) -> None:
        self._state["world"] = self._state.get("world", 0) + 1
        for live in self._live_recorders().values():
            live.begin_world()
        exchanges.forget()
        self.timeouts.forget_groups()

    def _live_recorders(self) -> dict[str, recorder.Recorder]:
        if "nccl" in self._recorders and not self._has_page:
            names = os.listdir(self._folder)
            self._has_page = any(n.startswith(f"{self._pid}-") and ".page" in n for n in names)
        return {k: it for k, it in self._recorders.items() if k != "nccl" or not self._has_page}

    def _run(self) -> None:
        # The launcher does not count the work of a thread with this name as the rank's.
        name_thread("rankwarden")
        self._ticks = self._main_still = 0
        while True:
            # A timed wait for a lock can go by the wall clock, which may be set back.
            sleep(TICK_SECONDS)
            with self._lock:
                if self._exiting.is_set():
                    return
                quietly(self._tick)

    def _tick(self) -> None:
        self._ticks += 1
        quietly(self._poll_recorders)
        quietly(self._probe_main_thread)
        quietly(self._serve_dump_request)
        if self._ticks % TICKS_BETWEEN_CHECKS == 0:
            quietly(marks.note_writes)
            self._state.update(self.timeouts.read())
        try:
            os.utime(self._stem + ".python")
        except FileNotFoundError:  # a cleaner of temporary files has removed it, and the dumps
            self._saved = b""
            for each in self._recorders.values():
                each.is_dumped = False
        self._save()

    def _poll_recorders(self, *, is_last: bool = False) -> None:
        for kind, live in self._live_recorders().items():
            is_due = live.poll(exchanges.total() if kind == "gloo" else 0)
            if (is_due or is_last) and self._may_dump(kind):
                replace(f"{self._stem}.{kind}.flight", live.dump())
                live.is_dumped = True
        self._state["waits_in_exchange"] = exchanges.is_waiting()

    def _may_dump(self, kind: str) -> bool:
        if kind == "nccl" and sys.modules["torch"].cuda.is_initialized():
            gpu.relax_capture_mode()
        return self._recorders[kind].may_dump

    def note_group_ending(self) -> None:
        with self._lock:
            if "nccl" in self._recorders:
                self._recorders["nccl"].note_destroying(is_live="nccl" in self._live_recorders())

    def _probe_main_thread(self) -> None:
        if not sys.modules["torch"].cuda.is_initialized():
            return
        self._probe = self._probe or MainThreadProbe()
        self._main_still = 0 if self._probe.has_run() else self._main_still + 1
        is_in_one_call = self._main_still >= TICKS_BEFORE_STUCK
        self._state.update(in_one_call=is_in_one_call, gpu="host-runs", nccl_is_finished=None)
        if not is_in_one_call:
            self._stop_gpu_probe()
            return
        self._state["gpu"] = None
        self._gpu_probe = self._gpu_probe or gpu.GpuProbe(lambda: name_thread("rankwarden"))
        self._state["gpu"] = self._gpu_probe.state()
        if self._state["gpu"] == "blocked" and "nccl" in self._recorders:
            self._state["nccl_is_finished"] = self._recorders["nccl"].has_finished_all()

    def _stop_gpu_probe(self) -> None:
        if self._gpu_probe:
            self._gpu_probe.stop()
            self._gpu_probe = None

    def _serve_dump_request(self) -> None:
        if self._state.get("has_served_request"):
            return
        with open(os.path.join(self._folder, DUMP_REQUEST)) as request:
            name = os.path.basename(request.read())
        self._state["has_served_request"] = bool(name)
        for kind, each in self._recorders.items():
            if name and self._may_dump(kind):
                file = f"gloo_{name}" if kind == "gloo" else name
                replace(os.path.join(self._folder, file), each.as_pickle())

    def _save(self) -> None:
        """Writes the state if it has changed."""
        import json

        recorders = {kind: _describe(kind, it) for kind, it in self._live_recorders().items()}
        state = dict(self._state, recorders=recorders, has_recorder=bool(self._recorders))
        data = json.dumps(state).encode()
        if data != self._saved:
            replace(self._stem + ".python", data)
            self._saved = data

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
        error = errors.uncaught_exception()
        return self.last_words if error is None else errors.describe(error)

    def _exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self._exiting.set()
        # The thread must not be inside PyTorch when the interpreter ends.
        if self._lock.acquire(timeout=2):
            self._lock.release()
        self._stop_gpu_probe()
        self._state.update(exiting=True, exception=self._exception(), gpu=None)
        quietly(lambda: self._poll_recorders(is_last=True))
        self._save()


def _describe(kind: str, live: recorder.Recorder) -> dict[str, Any]:
    groups = list(live.groups.values())
    if kind == "gloo":
        groups = [dict(group, exchanges=exchanges.of_group(group["name"])) for group in groups]
    counts = {name: getattr(live, name) for name in ("changes", "operations", "first_record")}
    return dict(counts, is_dumped=live.is_dumped, groups=groups)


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

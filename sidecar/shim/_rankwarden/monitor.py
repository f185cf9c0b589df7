"""Shows the agent what no health page can: PyTorch's groups, timeouts and exceptions, and the GPU.

Once PyTorch has made a process group, it keeps these files in the rank's folder:

- `PID.python`: the groups and their timeouts, a count of collectives, the state of the GPU, the
  exception and how far the process has come in leaving. Its modification time is a heartbeat, which
  stops while another thread holds the GIL.
- `PID.gloo.flight`, `PID.nccl.flight`: a flight recorder in a pause. NCCL's is read only where the
  plugin keeps no page.
- When the agent makes the file `dump-request`: each recorder with its stacks, as a pickle. NCCL's
  gets the name that the request holds, and Gloo's that name after `gloo_`.
"""

from __future__ import annotations

import os
import sys
from time import sleep

from . import ending, flight_recorder, gloo_p2p, gpu, markers, training_thread
from .files import RANK_DIR, name_thread, replace
from .hooks import quietly
from .main_thread import MainThreadProbe
from .timeouts import Timeouts, backends_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import timedelta
    from typing import Any

VERSION = 1
TICK_SECONDS = 0.25
TICKS_BEFORE_STUCK = 6
TICKS_BETWEEN_CHECKS = 4
DUMP_REQUEST = "dump-request"

_monitors: dict[int, Monitor] = {}


def current() -> Monitor:
    pid = os.getpid()  # a forked child has its parent's monitor, but not its thread
    if pid not in _monitors:
        _monitors[pid] = Monitor(os.environ[RANK_DIR])
    return _monitors[pid]


def existing() -> Monitor:
    """Raises if this process has no monitor."""
    return _monitors[os.getpid()]


class Monitor:
    def __init__(self, folder: str) -> None:
        import atexit
        import threading

        self._pid = os.getpid()
        self._stem = os.path.join(folder, str(self._pid))
        self._folder = folder
        # By their kind: gloo or nccl.
        self._recorders: dict[str, flight_recorder.Recorder] = {}
        self._has_page = False
        self._state: dict[str, Any] = {"version": VERSION, "pid": self._pid}
        self.timeouts = Timeouts()
        self._probe: MainThreadProbe | None = None
        self._gpu_probe: gpu.GpuProbe | None = None
        self._saved = b""
        self.has_ended_well = False
        # The error that the program was handling when it chose to exit, where that is looked for.
        self.last_error: dict[str, Any] | None = None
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

    def move_to(self, folder: str) -> None:
        """For a process that has turned out to be a rank of its own."""
        with self._lock:
            if folder != self._folder:
                quietly(lambda: os.unlink(self._stem + ".python"))
                self._folder, self._stem = folder, os.path.join(folder, str(self._pid))
                self._saved = b""

    def add(self, name: str, group: Any) -> None:
        import threading

        # Under a launcher, the monitor was made before the program began.
        ending.follow()
        with self._lock:
            if getattr(group, "group_desc", "") == "default_pg":
                self._begin_world()
            quietly(lambda: self._add_to_recorders(name, group))
            quietly(lambda: self.timeouts.add(group))
            self._state.update(self.timeouts.read(), thread=threading.get_native_id())
            quietly(self._save)
        if self._thread.ident is None:
            quietly(markers.count_writes_from_now)
            self._thread.start()

    def _add_to_recorders(self, name: str, group: Any) -> None:
        import torch

        found = (flight_recorder.find(backend) for backend in backends_of(group))
        for kind, dumps in {it[0]: it[1:] for it in found if it}.items():
            self._recorders.setdefault(kind, flight_recorder.Recorder(*dumps)).add(name, group)
            if kind == "gloo":
                gloo_p2p.install(torch._C._distributed_c10d.ProcessGroup)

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
        gloo_p2p.forget()
        self.timeouts.forget_groups()

    def _live_recorders(self) -> dict[str, flight_recorder.Recorder]:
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
        quietly(self._keep_out_of_captures)
        quietly(self._poll_recorders)
        quietly(self._probe_main_thread)
        quietly(self._serve_dump_request)
        if self._ticks % TICKS_BETWEEN_CHECKS == 0:
            quietly(markers.note_writes)
            self._state.update(self.timeouts.read())
            quietly(self._find_training_thread)
        try:
            os.utime(self._stem + ".python")
        except FileNotFoundError:  # a cleaner of temporary files has removed it, and the dumps
            self._saved = b""
            for each in self._recorders.values():
                each.is_dumped = False
        self._save()

    def _keep_out_of_captures(self) -> None:
        """This thread looks at other threads' frames, and so can be the last to hold their objects.
        Freeing a CUDA graph here must not break a capture that has begun meanwhile."""
        if sys.modules["torch"].cuda.is_initialized():
            gpu.relax_capture_mode()

    def _find_training_thread(self) -> None:
        self._state["thread"] = training_thread.find() or self._state["thread"]

    def _poll_recorders(self, *, is_last: bool = False) -> None:
        for kind, live in self._live_recorders().items():
            if (_poll(kind, live) or is_last) and self._may_dump(kind):
                replace(f"{self._stem}.{kind}.flight", live.as_json())
                live.is_dumped = True
        self._state["waits_in_exchange"] = gloo_p2p.is_waiting()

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
            # With the last tick's counts, it would seem to leave without its last collective.
            for kind, live in self._live_recorders().items():
                _poll(kind, live)
            self._state["leaving"] = stage if is_well else None
            self._save()

    def _note_end(self) -> None:
        import time

        if "ended_at" in self._state:
            return
        quietly(markers.note_writes)
        self.has_ended_well = ending.has_ended_well()
        if os.getpid() == self._pid:
            with self._lock:
                self._state["leaving"] = "exiting" if self.has_ended_well else None
                self._state.update(ended_at=time.monotonic(), exception=self._exception())
                self._save()

    def _exception(self) -> dict[str, Any] | None:
        error = ending.uncaught_exception()
        return self.last_error if error is None else ending.describe(error)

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


def _poll(kind: str, live: flight_recorder.Recorder) -> bool:
    return live.poll(gloo_p2p.total() if kind == "gloo" else 0)


def _describe(kind: str, live: flight_recorder.Recorder) -> dict[str, Any]:
    groups = list(live.groups.values())
    if kind == "gloo":
        groups = [dict(group, exchanges=gloo_p2p.of_group(group["name"])) for group in groups]
    counts = {name: getattr(live, name) for name in ("changes", "operations", "first_record")}
    return dict(counts, is_dumped=live.is_dumped, groups=groups)

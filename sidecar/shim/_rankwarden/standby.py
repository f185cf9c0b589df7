"""Lets the next attempt's interpreter do its imports while this attempt still runs.

A rank writes into a journal each module of the named packages that its program imports, with the
variables and the path that the program had set by then. A standby is started with the rank's very
command, and waits here, in Python's start-up, repeating those imports. Once released it returns,
and Python itself runs the program: so `__main__` is not imitated, and no frame of ours stays.

`launcher/standby` is the other end. It runs on Python 3.8 and later.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable, Iterator

# With these, an import could join the attempt that still runs.
RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT")


def take_part(role: str, when_warm: Callable[[], None]) -> None:
    """`role` is `LINE:PACKAGES:JOURNAL`, where only a standby has a line to the launcher."""
    line, packages, journal = role.split(":", 2)
    if line:
        _stand_by(int(line), journal, when_warm)
    else:
        os.close(os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    finders: list[Any] = sys.meta_path
    finders.insert(0, _Recorder(packages.split(","), journal))


class _Recorder:
    """A finder that finds nothing."""

    def __init__(self, packages: list[str], journal: str) -> None:
        self._prefixes = tuple(package + "." for package in packages)
        self._journal, self._pid = journal, os.getpid()
        self._given = dict(os.environ)
        self._recorded: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        try:
            if self._is_named(name) and self._is_programs(sys._getframe()):
                self._record(name)
        except Exception:  # the next attempt imports it itself
            pass

    def _is_named(self, module: str) -> bool:
        return (module + ".").startswith(self._prefixes)

    def _is_programs(self, frame: FrameType | None) -> bool:
        """Whether this is an import and no mere search, and no part of a recorded import."""
        while frame and frame.f_code.co_name.endswith("find_spec"):
            frame = frame.f_back
        if not frame or frame.f_code.co_name != "_find_and_load_unlocked":
            return False
        while frame:
            if frame.f_code.co_name == "<module>" and self._is_named(
                frame.f_globals.get("__name__", "")
            ):
                return False
            frame = frame.f_back
        return True

    def _record(self, name: str) -> None:
        if name in self._recorded or os.getpid() != self._pid:
            return
        self._recorded.add(name)
        now, path = dict(os.environ), [entry for entry in sys.path if type(entry) is str]
        names = {*now, *self._given}.difference(RENDEZVOUS)
        changes = {it: now.get(it) for it in names if now.get(it) != self._given.get(it)}
        with open(self._journal, "ab") as journal:
            journal.write(marshal.dumps((name, changes, path)))


def _stand_by(line: int, journal: str, when_warm: Callable[[], None]) -> None:
    """Returns once released."""
    import importlib
    import json
    import signal

    os.set_inheritable(line, False)
    # Schedulers send these to every process of a job, to ask for a checkpoint.
    requests = [it for it in (signal.SIGUSR1, signal.SIGUSR2) if not signal.getsignal(it)]
    for request in requests:
        signal.signal(request, _overhear)
    with open(line, "rb", buffering=0) as orders, open(journal, "rb") as imports:
        while (order := json.loads(orders.readline())) == "Warm":
            trouble = _warm(_entries(imports), line)
            if not trouble:
                when_warm()
            try:  # noqa: SIM105
                os.write(line, json.dumps(trouble).encode() + b"\n")
            except OSError:  # it has been released meanwhile
                pass
    for request in requests:
        if signal.getsignal(request) is _overhear:
            signal.signal(request, signal.SIG_DFL)
    os.environ.update(order["Release"])
    importlib.invalidate_caches()


def _overhear(number: int, frame: object) -> None:
    """Unlike SIG_IGN, this is not handed down to a process that an import starts."""


def _entries(journal: Any) -> Iterator[Any]:
    while True:
        start = journal.tell()
        try:
            yield marshal.load(journal)
        except EOFError:  # the end, or an entry that is being written
            journal.seek(start)
            return


def _warm(entries: Iterator[Any], line: int) -> str | None:
    """Imports until there is a new order, and says what makes this process unfit, if anything."""
    import select

    orders = select.poll()
    orders.register(line, select.POLLIN)
    for name, changes, path in entries:
        if orders.poll(0):
            break
        try:
            _import_as_the_rank_did(name, changes, path)
        except ImportError:  # the program has met this too, and will again
            pass
        except (Exception, SystemExit) as error:
            # Its message may hold a secret.
            return f"importing {name} ahead of time raises {type(error).__name__}"
        if _has_gpu_context():
            return f"importing {name} takes a GPU"
    return None


def _import_as_the_rank_did(name: str, changes: dict[str, str | None], path: list[str]) -> None:
    """Afterwards only what the import itself has changed is left: the program will do its part."""
    variables, own_path = {it: os.environ.get(it) for it in changes}, sys.path[:]
    path = path + [entry for entry in own_path if entry not in path]
    _set(changes)
    sys.path[:] = path
    try:
        __import__(name)
    finally:
        _set({it: old for it, old in variables.items() if os.environ.get(it) == changes[it]})
        added = [entry for entry in sys.path if entry not in path]
        leading = [entry for entry in added if entry in sys.path[: len(added)]]
        sys.path[:] = leading + own_path + added[len(leading) :]


def _set(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _has_gpu_context() -> bool:
    """Asks CUDA's driver only if it is loaded, and with calls that do not initialise it."""
    try:
        import ctypes

        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except (ImportError, OSError):
        return False
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for device in range(count.value):
        cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            return True
    return False

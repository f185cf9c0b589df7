"""Keeps PyTorch's store alive when rank 0 leaves early, as torchrun does by hosting it.

Rank 0 starts a small process that serves the store with the job's own PyTorch. That process ends
once rank 0 and all other clients have gone, so each attempt has a new store. A script can join the
job more than once, so each time after the first its keys get a new prefix.
"""

from __future__ import annotations

import os
import sys

from . import monitor
from .files import RANK_DIR, SHIM, name_thread, replace
from .hooks import C10D, after_import, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator, NoReturn

USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
# A flag in /proc/PID/stat.
PF_EXITING = 4
# A forked server keeps a copy of the rank's memory. Past this, it starts a new interpreter.
MAX_FORKED_BYTES = 1 << 30
START_SECONDS = 120
POLL_SECONDS = 0.005

KNOCKING_SECONDS = 3
KNOCKS_A_SECOND = 100
# A larger job takes longer to form anyway, and would flood the store.
MAX_KNOCKING_RANKS = 128
# Above this, a connection to a closed port of one's own machine can meet itself.
FIRST_EPHEMERAL_PORT = 32768

_prepared: list[Any] = []


def install() -> None:
    """Call once MASTER_PORT is set. A store on any other port is the script's own business."""
    port = os.environ.get("MASTER_PORT", "")
    # Only `run` and an NcclJob's launcher, which stand in for torchrun, ask for the store.
    is_wanted = os.environ.get(USE_AGENT_STORE) == "False" and not os.environ.get(SHIM)
    if is_wanted and os.environ.get(RANK_DIR) and port.isdigit():
        after_import(C10D, _Store(int(port)).patch)


class _Store:
    def __init__(self, port: int) -> None:
        self._port = port
        self._has_server = False
        self._is_connecting = False
        # How often a rank has joined a job of some size, by the name of the file that keeps that.
        self._joins: dict[str, int] = {}
        self._joining: str | None = None

    def patch(self, c10d: Any) -> None:
        module: Any = sys.modules["torch.distributed.rendezvous"]
        self._create, self._rendezvous = module._create_c10d_store, c10d.rendezvous
        self._set_default_group, self._prefixed = c10d._update_default_pg, c10d.PrefixStore
        module._create_c10d_store, c10d.rendezvous = self._connect, self._meet
        c10d._update_default_pg = self._note_joined
        if os.environ.get("RANK") == "0":
            self._patch_own_stores(module.TCPStore)

    def _patch_own_stores(self, store: Any) -> None:
        """A script may use the store before it joins the job, as torchrun's is there already."""
        create = store.__init__

        def __init__(it: Any, *args: Any, **kw: Any) -> None:
            port = args[1] if len(args) > 1 else kw.get("port")
            if port == self._port and not self._is_connecting and self._serve():
                if len(args) > 3:
                    args = (*args[:3], False, *args[4:])
                else:
                    kw["is_master"] = False
            create(it, *args, **kw)

        store.__init__ = __init__

    def _serve(self) -> bool:
        """Starts the server unless this rank has one, and returns whether it has one now."""
        was_connecting, self._is_connecting = self._is_connecting, True
        try:
            self._has_server = self._has_server or _find_or_start_server(self._port)
        finally:
            self._is_connecting = was_connecting
        return self._has_server

    def _meet(self, *args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
        quietly(lambda: monitor.current().note_timeout(kwargs["timeout"]))
        for store, rank, world_size in self._rendezvous(*args, **kwargs):
            if getattr(store, "port", None) == self._port:
                self._joining = f"joins-{rank}-of-{world_size}"
                if earlier := self._count(self._joining):
                    store = self._prefixed(f"rankwarden/{earlier}", store)
            yield store, rank, world_size

    def _count(self, name: str) -> int:
        """The file carries the count on to the next program of a shell script."""
        if name not in self._joins:
            self._joins[name] = 0
            quietly(lambda: self._joins.update({name: os.path.getsize(_in_folder(name))}))
        return self._joins[name]

    def _note_joined(self, group: Any) -> None:
        self._set_default_group(group)
        name, self._joining = self._joining, None
        if name and group is not None:
            self._joins[name] += 1
            quietly(lambda: replace(_in_folder(name), b"." * self._joins[name]))

    def _connect(self, host: str, port: int, rank: int, size: int, *args: Any, **kw: Any) -> Any:
        """A rank other than 0 only connects to the store, so rank 0 passes for one."""
        if port == self._port and rank != 0:
            quietly(lambda: _knock(host, port, size))
        elif port == self._port and (size != 1 or self._has_server):
            rank = 1 if self._serve() else 0
        self._is_connecting = True
        if self._has_server:
            os.environ[USE_AGENT_STORE] = "False"
        try:
            return self._create(host, port, rank, size, *args, **kw)
        finally:
            self._is_connecting = False
            if self._has_server:
                # A script's own TCPStore on that port then becomes a client, as under torchrun.
                os.environ[USE_AGENT_STORE] = "True"


def _in_folder(name: str) -> str:
    return os.path.join(os.environ[RANK_DIR], name)


def _find_or_start_server(port: int) -> bool:
    """A rank can have several processes. A file tells their server from a stranger on that port."""
    import fcntl

    try:
        with open(_in_folder("store"), "ab", buffering=0) as started:
            fcntl.lockf(started, fcntl.LOCK_EX)
            if os.fstat(started.fileno()).st_size and _hold_open(port):
                return True
            if not _start_server(port):
                return False
            quietly(lambda: started.write(b"."))
            return True
    except OSError:  # the folder has been removed
        return _start_server(port)


def _hold_open(port: int) -> bool:
    """Connects to a running server, which then stays for as long as this process lives."""
    import socket

    try:
        socket.create_connection(("localhost", port)).detach()
        return True
    except OSError:
        return False


def prepare() -> None:
    """A standby of rank 0 forks the server ahead of time, which saves a restart some 40 ms."""
    if os.environ.get("RANK") == "0" and os.environ.get("WORLD_SIZE") != "1":
        if C10D in sys.modules and not _prepared:
            _prepared.append(_fork_server())


def _start_server(port: int) -> bool:
    """Whether it runs. If not, rank 0 serves the store itself, as it would without us."""
    try:
        with _prepared.pop() if _prepared else _fork_server() as line:
            line.settimeout(START_SECONDS)
            line.sendall(f"{port} {os.environ.get('USE_LIBUV') != '0'}".encode())
            if not line.recv(1):
                return False
            # This end stays open for as long as rank 0 lives.
            line.detach()
        return True
    except OSError:
        return False


def _fork_server() -> Any:
    """Returns the socket on which it waits to be told its port."""
    import socket
    import warnings

    ours, theirs = socket.socketpair()
    theirs.setblocking(True)
    with theirs, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking with threads
        if (child := os.fork()) == 0:
            _become_server(theirs.fileno())
    quietly(lambda: os.waitpid(child, 0))
    return ours


def _become_server(line: int) -> NoReturn:
    """Runs in a copy of rank 0, and must keep nothing of it: no file, handler or finaliser."""
    import gc
    import signal

    try:
        gc.disable()
        for number in signal.valid_signals():
            # The other ranks may need the store while they save.
            if number == signal.SIGTERM or callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_IGN)
        os.setsid()
        # So that a script which waits for its children does not find this one.
        if os.fork():
            os._exit(0)
        os.dup2(line, 0)
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 1)
        os.dup2(null, 2)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        with open("/proc/self/statm") as sizes:
            _, resident, shared = map(int, sizes.read().split()[:3])
        if (resident - shared) * os.sysconf("SC_PAGE_SIZE") > MAX_FORKED_BYTES:
            os.environ.pop(RANK_DIR, None)
            paths = [os.path.dirname(os.path.dirname(__file__)), *sys.path]
            code = f"import sys; sys.path[:] = {paths!r}; import {__name__} as it; it.serve()"
            os.execv(sys.executable, [sys.executable, "-c", code])
        serve()
    finally:
        os._exit(0)


def serve() -> NoReturn:
    """Standard input is a socket to rank 0."""
    import socket
    import time

    from torch.distributed import TCPStore

    # A default timeout would make the copies of the server's sockets non-blocking.
    socket.setdefaulttimeout(None)
    name_thread("rankwarden-store")
    if not (order := os.read(0, 64).split()):
        os._exit(0)
    port, options = int(order[0]), {"use_libuv": False} if order[1] == b"False" else {}
    _store = TCPStore("localhost", port, is_master=True, wait_for_workers=False, **options)
    os.write(0, b"1")
    os.read(0, 1)
    began = time.thread_time()
    while _has_clients(port) and not _are_all_ranks_exiting():
        # A large job has many connections to look through.
        time.sleep(POLL_SECONDS + 20 * (time.thread_time() - began))
        began = time.thread_time()
    os._exit(0)


def _has_clients(port: int) -> bool:
    """The server is its own first client."""
    import socket

    found = 0
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as copy:
                if copy.family != socket.AF_UNIX and copy.getsockname()[1] == port:
                    found += bool(copy.getpeername())
        except OSError:  # just closed, or the listening socket
            pass
        if found > 1:
            return True
    return False


def _are_all_ranks_exiting() -> bool:
    """The kernel closes a process's sockets only after it has freed its memory. A restart would
    wait for that twice in a row: for the ranks, and then for this process."""
    from glob import escape, glob

    def is_exiting(state_file: str) -> bool:
        try:
            with open(f"/proc/{os.path.basename(state_file).split('.')[0]}/stat", "rb") as stat:
                return bool(int(stat.read().rpartition(b")")[2].split()[6]) & PF_EXITING)
        except (FileNotFoundError, ProcessLookupError):
            return True

    folder = os.environ.get(RANK_DIR)
    files = glob(f"{escape(os.path.dirname(folder))}/*/*.python") if folder else []
    are_all_here = str(len(set(map(os.path.dirname, files)))) == os.environ.get("WORLD_SIZE")
    return are_all_here and all(map(is_exiting, files))


def _knock(host: str, port: int, world_size: int) -> None:
    """Waits for the port to open. PyTorch's own retry sleeps for half a second, which is longer
    than all the rest of a restart from standby."""
    import socket
    import time

    if world_size > MAX_KNOCKING_RANKS or port >= FIRST_EPHEMERAL_PORT:
        return
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.inet_pton(family, host)  # raises for a name, which is not to be looked up so often
    deadline = time.monotonic() + KNOCKING_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        try:
            with socket.socket(family) as door:
                door.settimeout(left)
                return door.connect((host, port))
        except ConnectionRefusedError:
            time.sleep(1 / KNOCKS_A_SECOND)

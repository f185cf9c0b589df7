"""Sends this rank's records to another rank, and keeps those of a third.

The random state of a rank that is killed, or whose node is lost, is then still known. No call
blocks, and a broken connection only ends the backup.
"""

from __future__ import annotations

import hmac
import ipaddress
import os
import pickle
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from .timeline import NEXT, PAUSED, Record, Values

TOKEN_BYTES = 16
CONNECT_SECONDS = 5
# Past this, the receiver is stopped or unreachable, and further records are dropped.
MAX_BACKLOG_BYTES = 16 << 20
# Anyone can connect until the sender has. Older connections make room for newer ones.
MAX_STRANGERS = 8
LENGTH = struct.Struct("<I")


class Address(NamedTuple):
    host: str
    port: int
    token: bytes


class Backup:
    def __init__(self, is_one_node: bool) -> None:
        # By rank and step.
        self.records: dict[int, dict[int, Record]] = {}
        family, host = _own_address(is_one_node)
        # Rank 0's node may know itself only by a loopback address.
        is_hidden = not is_one_node and ipaddress.ip_address(host).is_loopback
        self._listener = socket.create_server(("" if is_hidden else host, 0), family=family)
        self._listener.setblocking(False)
        port = self._listener.getsockname()[1]
        self.address = Address("" if is_hidden else host, port, os.urandom(TOKEN_BYTES))
        self._callers: list[tuple[socket.socket, bytearray]] = []
        self._has_sender = self._has_sender_ended = False
        self._receiver: socket.socket | None = None
        self._backlog = bytearray()

    def connect(self, to: Address) -> None:
        receiver = socket.create_connection((to.host or _master(), to.port), CONNECT_SECONDS)
        receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        receiver.sendall(to.token)
        receiver.setblocking(False)
        self._receiver = receiver

    def add(self, rank: int, step: int, point: str, entry: tuple[int, Values], oldest: int) -> None:
        """`flush` sends it. The receiver forgets the steps before `oldest`."""
        if self._receiver and len(self._backlog) < MAX_BACKLOG_BYTES:
            message = pickle.dumps((rank, step, point, entry, oldest), protocol=4)
            self._backlog += LENGTH.pack(len(message)) + message

    def flush(self) -> None:
        try:
            if self._receiver and self._backlog:
                del self._backlog[: self._receiver.send(self._backlog, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._receiver = None

    def poll(self) -> None:
        self.flush()
        if not self._has_sender:
            self._accept()
        for caller, data in self._callers:
            with suppress(OSError):
                if not self._has_sender:
                    data += caller.recv(TOKEN_BYTES - len(data))
                    self._authenticate(caller, data)
                while self._has_sender and self._callers[0][0] is caller:
                    if not (more := caller.recv(1 << 16)):
                        self._has_sender_ended = True
                        break
                    data += more
        if self._has_sender:
            self._take_messages(self._callers[0][1])

    def is_due(self, step: int) -> bool:
        """Whether the sender is alive, and has yet to begin what follows this step."""
        records = [steps.get(step, {}) for steps in self.records.values()]
        return not self._has_sender_ended and any(not it.keys() & {NEXT, PAUSED} for it in records)

    def _accept(self) -> None:
        with suppress(OSError):
            caller, _ = self._listener.accept()
            caller.setblocking(False)
            self._callers.append((caller, bytearray()))
        while len(self._callers) > MAX_STRANGERS:
            self._callers.pop(0)[0].close()

    def _authenticate(self, caller: socket.socket, data: bytearray) -> None:
        if hmac.compare_digest(bytes(data), self.address.token):
            strangers = [other for other, _ in self._callers if other is not caller]
            for other in [self._listener, *strangers]:
                other.close()
            data.clear()
            self._callers, self._has_sender = [(caller, data)], True

    def _take_messages(self, data: bytearray) -> None:
        while len(data) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(data)[0]
            if len(data) < end:
                return
            rank, step, point, entry, oldest = pickle.loads(data[LENGTH.size : end])
            del data[:end]
            steps = self.records.setdefault(rank, {})
            steps.setdefault(step, {})[point] = entry
            for old in [it for it in steps if it < oldest]:
                del steps[old]

    def close(self) -> None:
        for each in [self._listener, self._receiver, *(caller for caller, _ in self._callers)]:
            if each:
                each.close()


def _master() -> str:
    return os.environ.get("MASTER_ADDR") or socket.gethostname()


def _own_address(is_one_node: bool) -> tuple[socket.AddressFamily, str]:
    """The one from which this node reaches rank 0. Connecting a datagram socket sends nothing."""
    if is_one_node:
        return socket.AF_INET, "127.0.0.1"
    family, *_, address = min(socket.getaddrinfo(_master(), 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]

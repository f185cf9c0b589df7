"""Has a rank wait for PyTorch's store at a quicker pace than PyTorch does.

A rank that comes a moment before rank 0 is refused, and PyTorch then sleeps for about half a
second: longer than all the rest of a restart from standby. So the rank first knocks until the port
is open. Whatever comes of that, PyTorch then connects as it always does.
"""

from __future__ import annotations

import os

import _rankwarden_shim as shim

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KNOCKING_SECONDS = 3
KNOCKS_A_SECOND = 100
# A larger job takes longer to form anyway, and would flood rank 0.
MAX_RANKS = 128
# Above this, a connection to a closed port of one's own machine can meet itself.
FIRST_EPHEMERAL_PORT = 32768


def install() -> None:
    if os.environ.get(shim.RANK_DIR):
        shim.after_import(shim.C10D, _knock_before_rendezvous)


def _knock_before_rendezvous(c10d: Any) -> None:
    rendezvous = c10d.rendezvous

    def knock_and_rendezvous(url: str, rank: int = -1, *args: Any, **kwargs: Any) -> Any:
        # This is a generator that has yet to connect, so no error of the store passes through here.
        meeting = rendezvous(url, rank, *args, **kwargs)
        if url == "env://":
            shim.quietly(lambda: _knock(int(os.environ["RANK"]) if rank < 0 else rank))
        return meeting

    c10d.rendezvous = knock_and_rendezvous


def _knock(rank: int) -> None:
    import socket
    import time

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0 or int(os.environ["WORLD_SIZE"]) > MAX_RANKS or port >= FIRST_EPHEMERAL_PORT:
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

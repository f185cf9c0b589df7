"""Counts Gloo's sends and receives, which its flight recorder leaves out or shows as finished."""

from __future__ import annotations

from . import stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The peer of a receive from any rank.
ANY = -1

# By group and peer: sends, and receives.
_counts: dict[str, dict[int, list[int]]] = {}
# The threads that have sent or received.
_threads: set[int] = set()
_is_installed = False


def install(process_group: Any) -> None:
    """All of `torch.distributed`'s sends and receives end in these methods."""
    global _is_installed
    if not _is_installed:
        _is_installed = True
        for method in ("send", "recv", "recv_anysource"):
            _count_calls(process_group, method)


def _count_calls(process_group: Any, method: str) -> None:
    from threading import get_ident

    call = getattr(process_group, method)

    def call_and_count(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = call(group, *args, **kwargs)
        try:
            given = [*args, *kwargs.values()]
            tensors = kwargs.get("tensors", given[0])
            peer = kwargs.get("dstRank", kwargs.get("srcRank", given[1]))
            if tensors[0].is_cpu:
                peers = _counts.setdefault(group.group_name, {})
                counts = peers.setdefault(ANY if method == "recv_anysource" else peer, [0, 0])
                counts[method != "send"] += 1
                _threads.add(get_ident())
        except Exception:  # a group without a name is not watched
            pass
        return work

    setattr(process_group, method, call_and_count)


def forget() -> None:
    _counts.clear()


def total() -> int:
    return sum(sum(counts) for peers in list(_counts.values()) for counts in list(peers.values()))


def of_group(name: str) -> list[list[int]] | None:
    """A peer, sends and receives for each peer; None if some receives have had no peer."""
    peers = dict(_counts.get(name, {}))
    return None if ANY in peers else [[peer, *counts] for peer, counts in peers.items()]


def is_waiting() -> bool:
    """Whether one of those threads waits for a work handle. A receive may be posted long before."""
    import linecache

    found = stacks.of_other_threads().items() if _threads else ()
    return any(".wait(" in linecache.getline(*stack[0]) for it, stack in found if it in _threads)

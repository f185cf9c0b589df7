"""How the ranks agree in `protect`, through PyTorch's store.

The first round uses no collective. If a rank never calls `protect`, the others then go on without
rescue, where a collective would have broken the job.
"""

from __future__ import annotations

import pickle
import time
from typing import Any, Callable, TypeVar, cast

import torch
import torch.distributed as dist

from . import NoRescue, warn
from .layout import own_rank, world_size

JOIN_SECONDS, NOTICE_SECONDS = 120.0, 10.0
LONGEST_SLEEP = 0.1
AGREED, TIMED_OUT = b"agreed", b"timed out"

T = TypeVar("T")


class Exchange:
    def __init__(self) -> None:
        self.rank, self.size = own_rank(), world_size()
        store = dist.distributed_c10d._get_default_store() if self.size > 1 else dist.HashStore()
        # A store can outlive a call, and a whole program.
        call = store.add(f"rankwarden/rescue/calls/{self.rank}", 1)
        self._store = dist.PrefixStore(f"rankwarden/rescue/{call}", store)

    def put(self, key: str, value: object) -> None:
        self._store.set(key, pickle.dumps(value, protocol=4))

    def get(self, key: str) -> Any:
        return pickle.loads(self._store.get(key))

    def agree(self, offer: object, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """Rank 0 calls `decide` with all offers. Each rank gets its own part of the result."""
        self.put(f"offer/{self.rank}", offer)
        deadline, result = time.monotonic() + JOIN_SECONDS, TIMED_OUT
        keys = [f"offer/{rank}" for rank in range(self.size if self.rank == 0 else 0)]
        if self.rank > 0:
            self._wait("result", deadline)
        elif self._wait_for_offers(keys, deadline):
            for rank, answer in enumerate(decide(list(map(self.get, keys)))):
                self.put(f"answer/{rank}", answer)
            result = AGREED
        # The first to write decides for all.
        if self._store.compare_set("result", "", result) != AGREED:
            raise NoRescue(f"not all ranks called protect within {JOIN_SECONDS:.0f} s")
        return self.get(f"answer/{self.rank}")

    def _wait_for_offers(self, keys: list[str], deadline: float) -> bool:
        soon = min(time.monotonic() + NOTICE_SECONDS, deadline)
        late = next((rank for rank, key in enumerate(keys) if not self._wait(key, soon)), None)
        if late is not None:
            warn(f"waiting for rank {late} to call rankwarden.protect; every rank must call it")
        return late is None or all(self._wait(key, deadline) for key in keys[late:])

    def _wait(self, key: str, deadline: float) -> bool:
        """The store's own wait would print a warning at its timeout."""
        began = time.monotonic()
        while not self._store.check([key]):
            if time.monotonic() > deadline:
                return False
            time.sleep(min(0.001 + (time.monotonic() - began) / 20, LONGEST_SLEEP))
        return True

    def together(self, action: Callable[[], T], device: Any) -> T:
        """Waits for all ranks to run it. If it fails on one, raises on all."""
        result, failed = None, self.size
        try:
            result = action()
        except Exception as error:
            reason = str(error) if isinstance(error, NoRescue) else f"{type(error).__name__}"
            self.put(f"failure/{self.rank}", f"rank {self.rank}: {reason}")
            failed = self.rank
        first = torch.tensor([failed], device=device)
        if self.size > 1:
            dist.all_reduce(first, dist.ReduceOp.MIN)
        if (failed := int(first.item())) < self.size:
            raise NoRescue(self.get(f"failure/{failed}"))
        return cast(T, result)

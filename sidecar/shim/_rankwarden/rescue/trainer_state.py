"""Notices that a Trainer subclass or a callback carries state that no copy holds.

That state is not restored, because an attribute may only say that this process has been set up. An
attribute that changes prevents a rescue, unless:

- it is a time, or an object such as a log writer
- it is a flag that only the first step has set
- it is the Trainer's, and a step assigns it before reading it, as with a loss that is kept for logs
"""

from __future__ import annotations

import inspect
import re
import sys
import time
from typing import Any, Iterator, Sequence

import torch

from . import NoRescue
from .accesses import Accesses
from .attributes import Name, Values, changed
from .descriptions import Descriptions, Read, package_of

# A callback whose code has none of these names only logs.
_OF_TRAINING = re.compile(r"model|optimizer|scheduler|trainer|data_?(loader|set)|training_stop")
_LOGS_OF_TRL = ("_metrics", "_stored_metrics", "_logs", "_total_train_tokens")
# The descriptions that stand for no data.
_NO_DATA = re.compile(r"None|a \S+")
_CLOCKS = [(clock, clock()) for clock in (time.time, time.monotonic)]


class TrainerState:
    def __init__(self, unsaved: Sequence[Any]) -> None:
        """`unsaved` has the Trainer and its callbacks, without those that are in `extra`."""
        self._trainer = next((it for it in unsaved if hasattr(it, "callback_handler")), None)
        owners = (it for it in unsaved if it is self._trainer or _may_affect_training(type(it)))
        self._owners = [(it, _names_of_transformers(type(it))) for it in owners]
        self._steps = 0
        self._before: Values | None = None
        self._exempt: set[Name] = set()
        self._accesses = Accesses({})

    def variables(self) -> Iterator[tuple[str, Any]]:
        for name, owner, key in self._places():
            yield f"{name}.{key}", vars(owner).get(key)

    def at_step(self, device: Any, read: Read) -> None:
        """Call at the top of each step. The first three show what changes, and how."""
        self._steps += 1
        if self._steps > 3:
            return
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        now = self._read(device, read)
        if self._before is None:
            self._before = now
        elif self._steps == 2:
            first = changed(self._before, now)
            self._before.update({n: it for n, it in first.items() if it in ("True", "False")})
            own = (it for it in first if it[0] == type(self._trainer).__name__)
            self._accesses = Accesses(dict.fromkeys(own, self._trainer))
        else:
            self._exempt |= {name for name, is_write in self._accesses.stop().items() if is_write}
            self.check(device, read)

    def check(self, device: Any, read: Read) -> None:
        if self._before is None:
            return
        if names := changed(self._before, self._read(device, read)).keys() - self._exempt:
            owner, key = min(names)
            raise NoRescue(
                f"`{owner}.{key}` changes during training; give `{owner.partition('.')[0]}` the "
                "methods state_dict and load_state_dict"
            )

    def close(self) -> None:
        self._accesses.stop()

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        seen: list[str] = []
        for owner, foreign in self._owners:
            seen.append(kind := type(owner).__name__)
            name = kind + "'" * (seen.count(kind) - 1)
            yield from ((name, owner, key) for key in list(vars(owner)) if key not in foreign)

    def _read(self, device: Any, read: Read) -> Values:
        descriptions = Descriptions(device, read)
        values = {(name, key): vars(owner).get(key) for name, owner, key in self._places()}
        for name, helper in descriptions.helpers(self.variables(), _is_users_helper).items():
            values.update({(name, key): it for key, it in dict(vars(helper)).items()})
        self._exempt |= {name for name, it in values.items() if _is_time(it)}
        described = {name: descriptions.of(it) for name, it in values.items()}
        return {name: it for name, it in described.items() if not _NO_DATA.fullmatch(it)}


def _is_time(value: Any) -> bool:
    return type(value) is float and any(start <= value <= clock() for clock, start in _CLOCKS)


def _is_users_helper(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_installed = "-packages" in file or "/lib/python" in file
    return not is_installed and not any(package_of(it) == "transformers" for it in kind.__mro__)


def _may_affect_training(kind: type) -> bool:
    own = (it for it in kind.__mro__ if package_of(it) not in ("transformers", "rankwarden"))
    methods = (inspect.unwrap(it) for base in own for it in vars(base).values() if callable(it))
    codes = [it.__code__ for it in methods if hasattr(it, "__code__")]
    words = (word for it in codes for word in (*it.co_names, *it.co_varnames, *it.co_consts))
    return any(_OF_TRAINING.search(it) for it in words if isinstance(it, str) and it.isidentifier())


def _names_of_transformers(kind: type) -> set[str]:
    modules = {it.__module__ for it in kind.__mro__ if package_of(it) == "transformers"}
    sources = "".join(inspect.getsource(sys.modules[it]) for it in modules)
    is_of_trl = any(package_of(it) == "trl" for it in kind.__mro__)
    return {*re.findall(r"self\.(\w+)", sources), *(_LOGS_OF_TRL if is_of_trl else ())}

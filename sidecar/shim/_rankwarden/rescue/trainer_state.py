"""Notices that a Trainer subclass or a callback carries state that no copy holds.

It follows their attributes, the Trainer's `args` and `state`, and the variables that the Trainer's
methods name. None is restored, because a value may only say that this process has been set up. One
that changes prevents a rescue, unless:

- it is a time, or an object such as a log writer
- it is a flag that only the first step has set
- it is the Trainer's, and a step assigns it before reading it, as with a loss that is kept for logs
- it is a callback's that only logs: the Trainer does not hold it, and it names no part of training
"""

from __future__ import annotations

import re
import time
from argparse import Namespace
from types import SimpleNamespace
from typing import Any, Iterator, Sequence

import torch

from . import NoRescue, user_code
from .accesses import Accesses
from .attributes import Name, Values, changed
from .descriptions import Descriptions, Read, package_of

_OF_TRAINING = re.compile(r"model|optimizer|scheduler|trainer|data_?(loader|set)|training_stop")
_LOGS_OF_TRL = ("_metrics", "_stored_metrics", "_logs", "_total_train_tokens")
# The descriptions that stand for no data.
_NO_DATA = re.compile(r"None|a \S+")
_CLOCKS = [(clock, clock()) for clock in (time.time, time.monotonic)]


class TrainerState:
    """`callbacks` are those that are not in `extra`."""

    def __init__(self, trainer: Any, callbacks: Sequence[Any]) -> None:
        kind = type(trainer)
        self._trainer, self._name = trainer, kind.__name__
        self._methods = user_code.own_methods(kind)
        self._methods += user_code.functions([trainer.compute_loss_func])
        of_step = (it for it in self._methods if it.__name__ in ("compute_loss", "training_step"))
        if "log_history" in user_code.words(of_step):
            raise NoRescue("its steps read `log_history`, whose losses differ after a restart")
        is_of_trl = any(package_of(it) == "trl" for it in kind.__mro__)
        inherited = user_code.inherited_attributes(kind) | set(_LOGS_OF_TRL if is_of_trl else ())
        # By name: an object, and its attributes that are not followed.
        self._owners: dict[str, tuple[Any, set[str]]] = {
            self._name: (trainer, inherited - {"compute_loss_func"}),
            f"{self._name}.args": (trainer.args, set()),
            f"{self._name}.state": (trainer.state, set(vars(type(trainer.state)()))),
        }
        steering = self._steering(callbacks)
        if hasattr(trainer, "state_dict"):
            self._owners, self._methods = {}, []
        for callback in steering:
            name = type(callback).__name__
            while name in self._owners:
                name += "'"
            self._owners[name] = callback, user_code.inherited_attributes(type(callback))
        self._steps = 0
        self._before: Values | None = None
        self._exempt: set[Name] = set()
        self._accesses = Accesses({})

    def _steering(self, callbacks: Sequence[Any]) -> list[Any]:
        if "callbacks" in user_code.words(self._methods):
            return list(callbacks)
        kinds = set(map(type, callbacks))
        search = Descriptions(None, bytes).helpers
        held = search(self.variables(), lambda it: it in kinds or _is_followed(it)).values()
        return [it for it in callbacks if id(it) in map(id, held) or _names_training(type(it))]

    def variables(self) -> Iterator[tuple[str, Any]]:
        return ((".".join(name).lstrip("."), it) for name, it in self._values().items())

    def at_step(self, device: Any, read: Read) -> None:
        """Call at the top of each step. The first three show what changes, and how."""
        self._steps += 1
        if self._steps > 3:
            return
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        if self._before is None:
            self._before = self._read(device, read)
        elif self._steps == 2:
            first = changed(self._before, self._read(device, read))
            self._before.update({n: it for n, it in first.items() if it in ("True", "False")})
            self._accesses = Accesses({it: self._trainer for it in first if it[0] == self._name})
        else:
            self._exempt |= {name for name, is_write in self._accesses.stop().items() if is_write}
            self.check(device, read)

    def check(self, device: Any, read: Read) -> None:
        if self._before is None:
            return
        if names := changed(self._before, self._read(device, read)).keys() - self._exempt:
            name = ".".join(min(names)).lstrip(".")
            raise NoRescue(f"`{name}` changes during training{self.remedy(name)}")

    def remedy(self, name: str) -> str:
        first = name.partition(".")[0]
        owner = first if first in self._owners else self._name
        return f"; keep it in `{owner}.state_dict` and `load_state_dict`"

    def close(self) -> None:
        self._accesses.stop()

    def _values(self) -> dict[Name, Any]:
        values = {("", name): it for name, it in user_code.outer_variables(self._methods)}
        for name, (owner, skipped) in self._owners.items():
            values.update(
                {(name, k): it for k, it in dict(vars(owner)).items() if k not in skipped}
            )
        return values

    def _read(self, device: Any, read: Read) -> Values:
        descriptions, values = Descriptions(device, read), self._values()
        for name, helper in descriptions.helpers(self.variables(), _is_followed).items():
            values.update({(name, key): it for key, it in dict(vars(helper)).items()})
        self._exempt |= {name for name, it in values.items() if _is_time(it)}
        described = {name: descriptions.of(it) for name, it in values.items()}
        return {name: it for name, it in described.items() if not _NO_DATA.fullmatch(it)}


def _is_time(value: Any) -> bool:
    return type(value) is float and any(start <= value <= clock() for clock, start in _CLOCKS)


def _is_followed(kind: type) -> bool:
    return kind in (Namespace, SimpleNamespace) or user_code.is_own_class(kind)


def _names_training(kind: type) -> bool:
    return any(map(_OF_TRAINING.search, user_code.words(user_code.own_methods(kind))))

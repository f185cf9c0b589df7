"""Tells which attributes of objects are assigned before anything reads them."""

from __future__ import annotations

from typing import Any, Mapping

from .attributes import Name

_MISSING = object()


class Accesses:
    """Until `stop`, a property on each object's class stands in for the attribute.

    An attribute that cannot be watched in this way counts as read.
    """

    def __init__(self, owners: Mapping[Name, Any]) -> None:
        self._names = {(id(it), name[1]): name for name, it in owners.items()}
        self._is_first_a_write: dict[tuple[int, str], bool] = {}
        # By class and attribute: what the class itself had there.
        self._replaced: dict[tuple[type, str], Any] = {}
        places = {(type(it), key) for (_, key), it in owners.items()}
        defaults = {place: getattr(*place, _MISSING) for place in places}
        for (kind, key), default in defaults.items():
            own = vars(kind).get(key, _MISSING)
            try:
                if not hasattr(default, "__get__"):
                    setattr(kind, key, self._property(key, default))
                    self._replaced[kind, key] = own
            except TypeError:  # a built-in class
                pass
        for (_, key), it in owners.items():
            if (type(it), key) not in self._replaced:
                self._is_first_a_write[id(it), key] = False

    def _property(self, key: str, default: Any) -> property:
        first = self._is_first_a_write

        def get(owner: Any) -> Any:
            first.setdefault((id(owner), key), False)
            if (value := owner.__dict__.get(key, default)) is not _MISSING:
                return value
            if not hasattr(type(owner), "__getattr__"):
                raise AttributeError(key)
            return owner.__getattr__(key)

        def put(owner: Any, value: Any) -> None:
            first.setdefault((id(owner), key), True)
            owner.__dict__[key] = value

        def delete(owner: Any) -> None:
            if owner.__dict__.pop(key, _MISSING) is _MISSING:
                raise AttributeError(key)

        return property(get, put, delete)

    def stop(self) -> dict[Name, bool]:
        """For each attribute that was used, whether it was assigned first."""
        while self._replaced:
            (kind, key), own = self._replaced.popitem()
            if own is _MISSING:
                delattr(kind, key)
            else:
                setattr(kind, key, own)
        first = self._is_first_a_write
        return {name: first[place] for place, name in self._names.items() if place in first}

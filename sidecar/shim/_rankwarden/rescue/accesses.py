"""Tells which attributes of modules are assigned before anything reads them."""

from __future__ import annotations

from typing import Any, Mapping

from .attributes import Name

_MISSING = object()


class Accesses:
    """Until `stop`, a property on each module's class stands in for the attribute."""

    def __init__(self, modules: Mapping[Name, Any]) -> None:
        self._names = {(id(it), name[1]): name for name, it in modules.items()}
        self._is_first_a_write: dict[tuple[int, str], bool] = {}
        places = {(type(it), key) for (_, key), it in modules.items()}
        # A class attribute, such as a default or a method, stays as it is.
        self._places = [(kind, key) for kind, key in places if not hasattr(kind, key)]
        for kind, key in self._places:
            setattr(kind, key, self._property(key))

    def _property(self, key: str) -> property:
        first = self._is_first_a_write

        def get(module: Any) -> Any:
            first.setdefault((id(module), key), False)
            value = module.__dict__.get(key, _MISSING)
            return module.__getattr__(key) if value is _MISSING else value

        def put(module: Any, value: Any) -> None:
            first.setdefault((id(module), key), True)
            module.__dict__[key] = value

        def delete(module: Any) -> None:
            if module.__dict__.pop(key, _MISSING) is _MISSING:
                raise AttributeError(key)

        return property(get, put, delete)

    def stop(self) -> dict[Name, bool]:
        """For each attribute that was used, whether it was assigned first."""
        while self._places:
            delattr(*self._places.pop())
        first = self._is_first_a_write
        return {name: first[place] for place, name in self._names.items() if place in first}

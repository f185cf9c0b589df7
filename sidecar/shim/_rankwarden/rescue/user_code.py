"""Tells what the methods of a user's subclass of a Hugging Face class refer to."""

from __future__ import annotations

import inspect
import re
import sys
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, Iterable, Iterator

from .descriptions import package_of


def own_methods(kind: type) -> list[FunctionType]:
    own = (it for it in kind.__mro__ if package_of(it) not in ("transformers", "rankwarden"))
    return functions(it for base in own for it in vars(base).values())


def functions(values: Iterable[Any]) -> list[FunctionType]:
    return [inspect.unwrap(it) for it in values if isinstance(it, FunctionType)]


def words(methods: Iterable[FunctionType]) -> set[str]:
    """The names in their code, also those in strings, as in `kwargs["model"]`."""
    codes = [code for it in methods for code in _codes(it.__code__)]
    found = (word for it in codes for word in (*it.co_names, *it.co_varnames, *it.co_consts))
    return {it for it in found if isinstance(it, str) and it.isidentifier()}


def outer_variables(methods: Iterable[FunctionType]) -> Iterator[tuple[str, Any]]:
    """The global and enclosing variables that they name."""
    for method in methods:
        names = (name for it in _codes(method.__code__) for name in it.co_names)
        yield from ((it, method.__globals__[it]) for it in names if it in method.__globals__)
        for name, cell in zip(method.__code__.co_freevars, method.__closure__ or ()):
            with suppress(ValueError):  # not yet assigned
                yield name, cell.cell_contents


def inherited_attributes(kind: type) -> set[str]:
    """Those that the code of its base classes in transformers uses."""
    modules = {it.__module__ for it in kind.__mro__ if package_of(it) == "transformers"}
    sources = "".join(inspect.getsource(sys.modules[it]) for it in modules)
    return set(re.findall(r"self\.(\w+)", sources))


def is_own_class(kind: type) -> bool:
    """Whether it is neither an installed package's, nor derived from one in transformers."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_installed = "-packages" in file or "/lib/python" in file
    return not is_installed and not any(package_of(it) == "transformers" for it in kind.__mro__)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)

"""Ways to run our code inside the job's, without ever raising into it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Sequence

C10D = "torch.distributed.distributed_c10d"


def quietly(action: Callable[[], object]) -> None:
    try:  # noqa: SIM105
        action()
    except Exception:
        pass


def after_import(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, action))


def provide(package: str, folder: str) -> None:
    """Makes one package of `folder` importable, in place of any that is installed."""
    sys.meta_path.insert(0, _Provider(package, folder))


class _Provider:
    def __init__(self, package: str, folder: str) -> None:
        self._package, self._folder = package, folder

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._package:
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [self._folder])


class _ImportHook:
    """Leaves finding and loading to the other finders, and acts once one module has loaded."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        try:
            # Other hooks that delegate, as this one does, must not come back here.
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            specs = (finder.find_spec(name, path, target) for finder in later)
            spec = next((spec for spec in specs if spec), None)
        except Exception:  # Python asks the other finders itself, and the job goes on unwatched
            return None
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module"):
            return spec
        load = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:
                quietly(lambda: self._action(module))

        quietly(lambda: setattr(loader, "exec_module", exec_module))
        return spec


def before(module: Any, name: str, action: Callable[..., None]) -> None:
    """Has each call of a function, if this version has it, call `action` first."""
    import functools

    function: Any = getattr(module, name, None)

    def act_and_call(*args: Any, **kwargs: Any) -> Any:
        quietly(lambda: action(*args, **kwargs))
        return function(*args, **kwargs)

    if function:
        setattr(module, name, functools.wraps(function)(act_and_call))


def after(module: Any, name: str, action: Callable[..., None]) -> None:
    """Has each call of a function that returns call `action` next, with the same arguments."""
    import functools

    function = getattr(module, name)

    def call_and_act(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        quietly(lambda: action(*args, **kwargs))
        return result

    setattr(module, name, functools.wraps(function)(call_and_act))

"""Chooses the hooks for a Python process, from the variables that it starts with."""

from __future__ import annotations

import os

from . import children, exit_status, joining, launcher, launcher_guard, rank, registry
from .files import RANK_DIR, SHIM
from .groups import watch_groups
from .hooks import C10D, after_import, provide


def install(folder: str) -> None:
    """`folder` is the one on PYTHONPATH that holds this package."""
    provide("rankwarden", folder)
    is_attached = os.environ.get(SHIM) == folder
    if is_attached:
        _restore_path(folder)
    may_register = registry.locate(os.path.dirname(folder) if is_attached else None)
    has_folder = bool(os.environ.get(RANK_DIR))
    if has_folder or may_register:
        after_import(C10D, watch_groups)
    if has_folder:
        rank.watch_process()
        _follow_if_launched()
    if may_register:
        _find_ranks()
    launcher_guard.install()


def _restore_path(folder: str) -> None:
    """The program sees the variable as it was. The preload library gives the next Python ours."""
    first, _, theirs = os.environ.get("PYTHONPATH", "").partition(":")
    if first == folder and theirs:
        os.environ["PYTHONPATH"] = theirs
    elif first == folder:
        del os.environ["PYTHONPATH"]


def _follow_if_launched() -> None:
    parent, _, inspector = os.environ.get(launcher.REGISTERED_BY, "").partition(" ")
    if inspector:
        after_import(C10D, lambda _: rank.allow_reading_by(int(inspector)))
    if parent == str(os.getppid()):
        exit_status.follow(None)


def _find_ranks() -> None:
    after_import(C10D, joining.watch_pytorch)
    after_import("jax._src.distributed", joining.watch_jax)
    after_import("subprocess", launcher.watch_popen)
    after_import("subprocess", children.watch_popen)
    after_import("multiprocessing.popen_fork", children.watch_multiprocessing)
    after_import("multiprocessing.popen_forkserver", children.watch_forkserver)
    # This hook shows in tracebacks. Under `run`, the child's output has the exception anyway.
    if registry.PLANNED_WORLD_SIZE not in os.environ:
        after_import("multiprocessing.process", exit_status.watch_multiprocessing)

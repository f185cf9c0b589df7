"""Describes the exception that a process ends with."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_FRAMES = 64
MAX_CAUSES = 8
MAX_ERROR_CHARACTERS = 8192


def uncaught_exception() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    # Tools such as pytest set last_value too. Only the interpreter's own reaches the top frame.
    top = None if error is None else error.__traceback__
    return error if top and top.tb_frame.f_back is None else None


def describe(outermost: BaseException) -> dict[str, Any]:
    import traceback

    error: BaseException | None = outermost
    # A program may have wrapped the error that shows it to be a victim.
    causes: list[str] = []
    while error is not None and len(causes) < MAX_CAUSES:
        causes.append(f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS])
        error = error.__cause__ or error.__context__
    text = "\n".join(causes)
    frames = [
        {"file": _text(f.f_code.co_filename), "line": line or 0, "function": f.f_code.co_name}
        for f, line in traceback.walk_tb(outermost.__traceback__)
        if not f.f_globals.get("__name__", "").startswith("_rankwarden.")
    ]
    return {"text": _text(text), "frames": frames[::-1][:MAX_FRAMES]}


def _text(text: str) -> str:
    """Replaces the lone surrogates that undecodable file names leave, which JSON cannot carry."""
    return text.encode(errors="replace").decode()

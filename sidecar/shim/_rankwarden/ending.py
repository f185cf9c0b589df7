"""Tells how a program has ended, which Python does not say at exit: well, or with which exception.

It has ended well if its outermost frame has returned, or `sys.exit` with a status of success was
not caught. Any other end, such as `raise SystemExit`, is not known to be a good one.
"""

from __future__ import annotations

import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

MAX_FRAMES = 64
MAX_CAUSES = 8
MAX_ERROR_CHARACTERS = 8192

_MAIN_THREAD = _thread.get_ident()
_outermost: Any = None
# For each call of sys.exit that nothing caught, whether it meant success.
_uncaught_exits: list[bool] = []


def install() -> None:
    original = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        _witness = _Witness(is_success(status))
        original(status)

    exit.__doc__, exit.__module__, exit.__qualname__ = original.__doc__, "sys", "exit"
    sys.exit = exit


class _Witness:
    """Lives as long as a SystemExit's traceback. Only the interpreter drops that from no frame."""

    def __init__(self, success: bool) -> None:
        self._success = success

    def __del__(self) -> None:
        try:
            if sys._getframe().f_back is None and is_main_thread():
                _uncaught_exits.append(self._success)
        except Exception:  # the interpreter is being torn down
            pass


def is_main_thread() -> bool:
    return _thread.get_ident() == _MAIN_THREAD


def is_success(status: object) -> bool:
    return status is None or (isinstance(status, int) and status == 0)


def follow() -> None:
    """Call while the program runs."""
    global _outermost
    frame = sys._current_frames().get(_MAIN_THREAD)
    while frame is not None:
        _outermost, frame = frame, frame.f_back


def has_ended_well() -> bool:
    """Call once, when it has ended. The frame is let go, or its globals would never be freed."""
    global _outermost
    frame, _outermost = _outermost, None
    if uncaught_exception() is not None:
        return False
    if _uncaught_exits or frame is None:
        return bool(_uncaught_exits) and all(_uncaught_exits)
    import opcode

    last: int = frame.f_code.co_code[frame.f_lasti]
    return opcode.opname[last].startswith("RETURN_")


def is_last_call(frame: Any) -> bool:
    """Whether the program does nothing more once the call that `frame` is making has returned."""
    import threading

    while frame is not None:
        if not _only_returns(frame):
            return False
        frame = frame.f_back
    return all(it.daemon or it is threading.main_thread() for it in threading.enumerate())


def _only_returns(frame: Any) -> bool:
    import dis

    harmless = (
        "POP_TOP",
        "POP_BLOCK",
        "NOP",
        "LOAD_CONST",
        "LOAD_FAST",
        "LOAD_SMALL",
        "STORE_FAST",
    )
    offset = frame.f_lasti + 1
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset < offset:
            continue
        if instruction.opname == "JUMP_FORWARD":
            offset = instruction.argval
        elif not instruction.opname.startswith(harmless):
            return instruction.opname in ("RETURN_VALUE", "RETURN_CONST")
    return False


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

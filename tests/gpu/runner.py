"""Runs the cases of a GPU script, and prints how each went."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from support.run import Run

# PyTorch gives the version of NCCL that it was built with, which need not be the one that it loads.
VERSIONS = """
import ctypes, torch
ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
print(torch.__version__, f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}")
"""
LARGEST_KEPT = 4 << 20


class Skipped(Exception):
    """The case needs something that this machine lacks."""


def versions():
    """Those of PyTorch and NCCL."""
    return subprocess.check_output([sys.executable, "-c", VERSIONS], text=True).split()


def ras_port(number):
    """The first of ten ports for a job, below those that the kernel hands out."""
    return int(os.environ.get("RAS_PORT", 18000)) + 10 * number


def preloading(library):
    """A value for LD_PRELOAD that keeps what is there, which may choose the NCCL."""
    return f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()


def interrupt(run):
    """Ends a run so that it writes its report. A second signal does not wait for the ranks."""
    for _ in range(10):
        run.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            return run.process.wait(1)


def keep(folder, copy):
    """Copies the output, the report and the evidence, without sockets and large checkpoints."""
    for file in Path(folder).rglob("*"):
        place = file.relative_to(folder)
        is_wanted = place.parts[0] in ("err", "out", "state")
        if file.is_file() and (is_wanted or file.stat().st_size <= LARGEST_KEPT):
            (copy / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy / place)


def excerpt(run):
    lines = run.err.splitlines()
    ours = [line for line in lines if re.match("rankwarden: (?!starting rank|evidence)", line)]
    errors = [line for line in lines if re.search(r"\w+Error: ", line) and line not in ours]
    return "\n".join(f"    {line[:300]}" for line in [*errors[:3], *ours[:6]] or lines[-6:])


def outcome(number, name, case, kept_in):
    runs, began = [], time.monotonic()

    def say(text):
        print(f"{name} ({time.monotonic() - began:.0f} s): {text}\n", end="", flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        folder = Path(root, "run")

        def start(*args, env=(), part=0, **options):
            """A case's second job, of up to five ranks, runs as its `part` 1."""
            env = {"RAS_PORT": str(ras_port(number) + 5 * part), **dict(env)}
            runs.append(Run(folder / "second" if part else folder, *args, env=env, **options))
            return runs[-1]

        try:
            say(case(start) or "ok")
            return "passed"
        except Skipped as reason:
            say(f"skipped, as {reason}")
            return "skipped"
        except Exception as error:
            for run in runs:
                interrupt(run)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            say("\n".join([f"FAILED at {where}: {error!r:.700}", *map(excerpt, runs)]))
            if kept_in:
                (kept_in / name).mkdir(parents=True, exist_ok=True)
                (kept_in / name / "failure").write_text(traceback.format_exc())
                keep(folder, kept_in / name)
            return "failed"
        finally:
            for run in runs:
                run.close()


def run_cases(cases, side_by_side=1, kept_in=None, alone=()):
    """Returns whether some passed and none failed. `kept_in` gets the files of those that fail.

    The cases named in `alone` run first, one at a time.
    """
    numbered, started = list(enumerate(cases)), {}
    for is_alone, at_once in [(True, 1), (False, side_by_side)]:
        with ThreadPoolExecutor(at_once) as pool:
            started |= {
                name: pool.submit(outcome, number, name, case, kept_in)
                for number, (name, case) in numbered
                if (name in alone) == is_alone
            }
    passed, failed, skipped = (
        [name for name, it in started.items() if it.result() == word]
        for word in ("passed", "failed", "skipped")
    )
    print(f"{len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped")
    for word, names in [("Failed:", failed), ("Skipped:", skipped)]:
        if names:
            print(word, *names)
    return bool(passed) and not failed

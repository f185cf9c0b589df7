"""Runs the cases of a GPU script, and prints how each went."""

import tempfile
import time
import traceback

from harness import Run


def passes(name, case):
    runs, began = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:

        def start(*args, **options):
            runs.append(Run(folder, *args, **options))
            return runs[-1]

        try:
            result = case(start) or "ok"
            print(f"{name} ({time.monotonic() - began:.0f} s): {result}", flush=True)
            return True
        except Exception:
            output = "".join(run.err[-1500:] for run in runs)
            print(f"{name}: FAILED\n{traceback.format_exc()[-2500:]}{output}", flush=True)
            return False
        finally:
            for run in runs:
                run.close()


def run_cases(cases):
    """Returns whether there were any, and all passed."""
    results = [passes(name, case) for name, case in cases]
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return bool(results) and all(results)

#!/usr/bin/env python3
"""Stock PyTorch on real NCCL, four ranks on one GPU, watched through the plugin.

    tests/gpu/run.py BINARY [FAULT...]

Needs only Python with a CUDA build of PyTorch (NCCL 2.28 or later) and a rankwarden binary.
Prints how long each fault took to be named, and fails if that is later than promised.
"""

import os
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from harness import Run, ddp, place_of

STALL = 8
# The fault, its rank, its cause, and the seconds within which it must be named.
FAULTS = [
    ("none", 0, None, None),
    ("killed", 1, "crashed", 2),
    ("raises", 3, "crashed", 2),
    ("sleeps", 2, "absent", 7),
    ("holds-gil", 1, "absent", 7),
    ("cascade", 3, "absent", 7),
    ("stopped", 0, "frozen", 7),
    ("checkpoints", 0, None, None),
    ("mismatch", 0, "mismatch", 2),
]
weights = set()


def check(run, fault, rank, cause, limit):
    run.finish(1 if cause == "mismatch" else 0)
    if cause != "mismatch":
        weights.add(run.out.split()[-1])
        assert len(weights) == 1, weights
    if not cause:
        assert run.incidents == []
        return "no incident"
    assert run.incidents == [(cause, [rank], "fail" if cause == "mismatch" else "restart")]
    (incident,) = run.report["incidents"]
    if cause == "mismatch":
        assert "of 1048576 f32" in incident["summary"] and "of 4194304 f32" in incident["summary"]
    if fault in ("raises", "sleeps", "holds-gil", "cascade"):
        assert place_of(fault) in incident["summary"]
    seconds = incident["detected_at"] - float((run.folder / "fault").read_text())
    assert seconds <= limit, f"named after {seconds:.3f} s"
    return f"named after {seconds:.3f} s: {incident['summary']}"


def main():
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= {fault for fault, *_ in FAULTS}:
        sys.exit(__doc__)
    os.environ["RANKWARDEN_BINARY"] = str(Path(sys.argv[1]).resolve())
    chosen = [row for row in FAULTS if row[0] in (sys.argv[2:] or row)]
    failed = 0
    for fault, rank, cause, limit in chosen:
        with tempfile.TemporaryDirectory() as folder:
            env = {"PYTHON_EXEC": sys.executable, "CHECKPOINT_SECONDS": str(3 * STALL)}
            if fault == "holds-gil":  # also covers groups that have both backends
                env["BACKENDS"] = "cpu:gloo,cuda:nccl"
            run = Run(folder, *ddp("nccl", fault, rank, "--stall-timeout", f"{STALL}s"), env=env)
            try:
                print(f"{fault}: {check(run, fault, rank, cause, limit)}", flush=True)
            except Exception:
                failed += 1
                print(f"{fault}: FAILED\n{traceback.format_exc()}{run.err[-3000:]}", flush=True)
            finally:
                run.close()
    print(f"{len(chosen) - failed} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()

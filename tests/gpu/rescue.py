#!/usr/bin/env python3
"""Rescue on real NCCL, with ranks that share one GPU.

    tests/gpu/rescue.py BINARY [CASE...] [--side-by-side N] [--keep FOLDER]

Each job must end with the weights and the optimizer state of the same job without faults.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from runner import run_cases, versions

from support.rescue import digests, in_turn, launch, resumed

STALL = ["--stall-timeout=6s"]
CAUSES = {
    "kill": "crashed",
    "stop": "frozen",
    "sleep": "absent",
    "assert": "cuda-error",
    "stick": "gpu-stuck",
}


def each_fault(phase):
    """They strike in steps 3, 6 and so on, before the gradients are reduced."""
    return [(n % 2, how, phase, 3 * n) for n, how in enumerate(CAUSES, 1)]


def survives(ranks, args, faults, start, *, job="protected.py", flags=STALL, steps=None):
    """It must resume at `steps`. By default only the interrupted step is repeated."""
    args = [ranks, "--backend=nccl", f"--steps={faults[-1][-1] + 2}", *args]
    options = {"job": job, "limits": flags, "PYTHON_EXEC": sys.executable}
    with ThreadPoolExecutor(1) as pool:
        healthy = pool.submit(launch(partial(start, part=1), *args, **options).finish)
        run = launch(start, *args, faults=in_turn(*faults), **options)
        assert run.process.wait(60 * (len(faults) + 1)) == 0
        expected = digests(healthy.result().folder)
    reasons = [it["reason"] for it in run.finish().report["rescues"] if "reason" in it]
    found = resumed(run.folder)[1:], [cause for cause, _, _ in run.incidents], digests(run.folder)
    steps = steps or [step - 1 for *_, step in faults]
    if "--runs-ahead" in args:
        # If the GPU had not begun the interrupted step, the one before it runs again.
        steps = [it - (it - 1 in found[0]) for it in steps]
    causes = [CAUSES[it[1]] for it in faults]
    if "--other-batches" in args:
        causes.append("crashed")
        assert "resumed with another batch" in reasons[0]
    assert found == (steps, causes, expected), (found, expected, reasons)
    return f"resumed at steps {steps}" + "".join(f"; {it}" for it in reasons)


CASES = {
    # The last fault comes between steps 17 and 18, so step 17 runs again.
    "trainer": partial(
        survives,
        2,
        [],
        [*each_fault("backward"), (1, "kill", "start", 18)],
        job="protected_trainer.py",
        steps=[2, 5, 8, 11, 14, 16],
    ),
    "hsdp": partial(survives, 4, ["--kind=hsdp", "--attributes"], each_fault("loss")),
    "ddp": partial(survives, 3, ["--amp", "--batch-norm", "--attributes"], each_fault("loss")),
    # The host queues later optimizer steps behind the collective that never ends.
    "ddp-ahead": partial(survives, 2, ["--fused", "--amp", "--runs-ahead"], each_fault("loss")),
    # The steps before these evaluations run again. Step 3 overflows.
    "evaluation": partial(
        survives,
        2,
        ["--fused", "--amp", "--batch-norm", "--evaluate=no-grad"],
        [(1, "kill", "evaluation", 3), (0, "sleep", "evaluation", 9)],
    ),
    "fsdp": partial(
        survives,
        2,
        ["--kind=fsdp", "--checkpoint-every=4"],
        [(1, "sleep", "loss", 3), (1, "kill", "loss", 7)],
        steps=[2, 4],
    ),
    # The rescued attempt is ended at its first batch, and the next one starts over.
    "other-batches": partial(
        survives, 2, ["--other-batches"], [(1, "kill", "loss", 3)], steps=[2, 0]
    ),
    # With default settings, a hang lasts until the job's own timeout.
    "own-timeout": partial(survives, 2, ["--timeout=20"], [(1, "sleep", "loss", 3)], flags=[]),
}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(CASES))
    parser.add_argument("--side-by-side", type=int, default=1)
    parser.add_argument("--keep", type=Path)
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    print("PyTorch {}, NCCL {}".format(*versions()), flush=True)
    return run_cases([(it, CASES[it]) for it in args.names or CASES], args.side_by_side, args.keep)


if __name__ == "__main__":
    sys.exit(not main())

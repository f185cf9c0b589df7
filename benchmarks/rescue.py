#!/usr/bin/env python3
"""What rescue costs, and how much time it saves. See docs/performance.md.

    benchmarks/rescue.py BINARY [--backend nccl] [--gigabytes N] [--interval SECONDS] [PART]...

The parts are overhead, copy and time_lost. The last needs transformers, accelerate and
nvidia-resiliency-ext. Run it with a Python that has PyTorch.
"""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import peers
from recovery import rankwarden
from support.paths import JOBS
from support.rescue import Fault, events, planted, resumed

STEP_SECONDS, RANKS, FIRST_CHECKPOINT = 0.25, 2, 8


def overhead(args):
    """Where the host is the bottleneck, no hook is hidden behind the GPU's work."""
    for bottleneck in ["gpu", "host"] if args.backend == "nccl" else ["host"]:
        job = [JOBS / "rescue_costs.py", args.backend, "overhead", bottleneck]
        with rankwarden(*job, ranks=RANKS) as run:
            assert "will not be rescued" not in run.finish().err
            turns = events(run.folder, "timed")
        plain, protected = (
            1000 * median(s for it in turns if it["is_protected"] == side for s in it["seconds"])
            for side in (False, True)
        )
        times = f"{plain:.2f} ms without protect, {protected:.2f} ms with it"
        print(f"a step bound by the {bottleneck}: {times}, {protected / plain - 1:+.2%}")


def copy(args):
    job = [JOBS / "rescue_costs.py", args.backend, "copy", args.gigabytes]
    with rankwarden("--max-restarts=1", *job, ranks=1) as run:
        run.finish()
        (plain,), (saved,), (restored,) = (
            events(run.folder, kind) for kind in ("plain", "saved", "restored")
        )
    for name, seconds in {
        "plain copy into memory that is already pinned": plain["copying"],
        "plain copy, with the allocation of that memory": plain["copying"] + plain["allocating"],
        "plain write from there into /dev/shm": plain["writing"],
        "rescue: copy, with checksums": saved["seconds"],
        "rescue: check and restore": restored["seconds"],
    }.items():
        print(f"{name:50}{seconds:6.2f} s {plain['bytes'] / 1e9 / seconds:6.1f} GB/s")


def time_lost(args):
    """A rank is killed halfway between two checkpoints, where the loss is the average one."""
    peers.require("transformers", "accelerate", "nvidia_resiliency_ext")
    interval = round(args.interval / STEP_SECONDS)
    fault = Fault(1, 1, "kill", "start", FIRST_CHECKPOINT + interval // 2)
    job = [JOBS / "protected_trainer.py", f"--backend={args.backend}", f"--steps={fault.step + 2}"]
    job += [f"--step-seconds={STEP_SECONDS}", f"--checkpoint-every={interval}"]
    job += [f"--first-checkpoint={FIRST_CHECKPOINT}", "--width=256", "--layers=4"]
    ours = {
        "run, rescue and standby": ["--standby-modules=transformers,accelerate"],
        "run, rescue": [],
    }
    # The other jobs keep their GPU memory, which ft_launcher would wait for.
    theirs = {"torchrun": [], "ft_launcher": ["--ft-gpu-memory-reclaim-timeout=0"]}
    with ExitStack() as stack:
        sides, lost = {}, {}
        for number, (side, flags) in enumerate((ours | theirs).items()):
            env = {"FAULTS": planted([fault]), "RAS_PORT": str(19000 + 10 * number)}
            env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
            if side in ours:
                started = rankwarden("--max-restarts=1", *flags, *job, ranks=RANKS, env=env)
                run = stack.enter_context(started)
                sides[side] = run.folder, run.process
            else:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                command = [*flags, *job, "--unprotected"]
                started = peers.launched(side, folder, RANKS, 1, *command, env=env)
                sides[side] = folder, stack.enter_context(started)
        for side, (folder, process) in sides.items():
            assert process.wait(3 * args.interval + 180) == 0, side
            lost[side] = delay(events(folder, "finished"), fault.step + 1), resumed(folder)[1]
            print(f"{side}: {lost[side][0]:.2f} s", file=sys.stderr, flush=True)
    best = min(lost[side][0] for side in theirs)
    for side, (seconds, step) in lost.items():
        repeated = fault.step - 1 - step
        print(f"{side:25}{seconds:6.2f} s lost, {repeated:3} steps repeated {best / seconds:5.1f}x")


def delay(finished, step):
    """How much later `step` has ended than it would have at the first attempt's pace."""
    *_, earlier, _, _, _, _, last = (it for it in finished if it["attempt"] == 1)
    pace = (last["time"] - earlier["time"]) / (last["step"] - earlier["step"])
    (end,) = (it["time"] for it in finished if (it["attempt"], it["step"]) == (2, step))
    return end - last["time"] - pace * (step - last["step"])


def main():
    parts = {part.__name__: part for part in [overhead, copy, time_lost]}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--gigabytes", type=float, default=10, help="of state, for copy")
    parser.add_argument("--interval", type=float, default=120, help="between checkpoints")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    for part in args.parts or parts:
        parts[part](args)


if __name__ == "__main__":
    main()

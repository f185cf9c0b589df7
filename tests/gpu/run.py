#!/usr/bin/env python3
"""Stock PyTorch, its frameworks and JAX on real NCCL, with ranks that share one GPU.

Needs a rankwarden binary, a C compiler, and Python with a CUDA build of PyTorch. A case whose
framework is missing is skipped. Prints how long each fault took to be named, and fails if that is
later than promised.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from cases import ALONE, CASES, GROUPS
from runner import run_cases, versions


def with_this_python(case, start):
    return case(lambda *args, **env: start(*args, env={"PYTHON_EXEC": sys.executable, **env}))


def main():
    known = f"The groups are {', '.join(GROUPS)}. The cases are {', '.join(CASES)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=known)
    parser.add_argument("binary", type=Path)
    parser.add_argument("names", nargs="*", metavar="CASE|GROUP", help="by default all")
    parser.add_argument("--without", action="append", default=[], metavar="CASE|GROUP")
    parser.add_argument("--side-by-side", type=int, default=1, metavar="N", help="cases at once")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for failed cases' files")
    args = parser.parse_intermixed_args()
    if unknown := {*args.names, *args.without} - CASES.keys() - GROUPS.keys():
        parser.error(f"there is no {min(unknown)}. {known}")
    os.environ["RANKWARDEN_BINARY"] = str(args.binary.resolve())
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    print("PyTorch {}, NCCL {}".format(*versions()), flush=True)
    expand = lambda names: {case for name in names for case in GROUPS.get(name, [name])}
    wanted = expand(args.names or CASES) - expand(args.without)
    chosen = [(name, partial(with_this_python, CASES[name])) for name in CASES if name in wanted]
    return run_cases(chosen, args.side_by_side, args.keep, ALONE)


if __name__ == "__main__":
    sys.exit(not main())

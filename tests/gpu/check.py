#!/usr/bin/env python3
"""`rankwarden check` on healthy GPUs: it passes, and each way to make it fail does.

    tests/gpu/check.py FOLDER [WORD...]

FOLDER holds `rankwarden`, the sidecar's test binary as `sidecar`, and `image.tar` from
`hack/image.py`. With WORDs, only the cases whose names hold one are run. NCCL is PyTorch's own.
The cases `image-*` need root, for a mount namespace of their own.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from runner import run_cases

from support.libraries import compile_library, use_pytorchs_nccl
from support.waiting import PATIENCE

STEPS = {"gpus", "memory", "memory-bandwidth", "host-bandwidth", "nccl", "ecc", "remapped-rows"}
NO_NCCL = {"RANKWARDEN_NCCL_LIBRARY": "/nonexistent/libnccl.so.2"}
# An all-reduce that returns success and does nothing. Every other function is NCCL's.
IDLE_NCCL = "int ncclAllReduce(void) { return 0; }"
# The same, but it never returns.
HUNG_NCCL = "int pause(void); int ncclAllReduce(void) { for (;;) pause(); }"
DRIVER = re.compile(r"lib(cuda|nvidia-(ml|ptxjitcompiler|nvvm\d*|gpucomp))\.so\.[\d.]+")
CONFINE = """
mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && mount --rbind /dev "$0/dev" &&
mount --rbind /proc "$0/proc" && mount --rbind /sys "$0/sys" && mount -t tmpfs tmp "$0/tmp" &&
exec env -i "$@"
"""


def execute(command, code, env=()):
    environment = os.environ | dict(env)
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == code, run.stdout + run.stderr[-1500:]
    return run


def check(code, *flags, env=()):
    return execute([built / "rankwarden", "check", *map(str, flags)], code, env)


def passes(_start):
    run = check(0, "--require-nccl", "--gpus", count)
    assert run.stderr == "" and run.stdout.splitlines()[-1].startswith("The check passed")
    return "\n" + run.stdout


def as_json(_start):
    run = check(0, "--json", env={"NCCL_DEBUG": "INFO"})
    report = json.loads(run.stdout)
    assert report["passed"] and len(report["gpus"]) == count and "NCCL INFO" in run.stderr
    assert {step["name"] for step in report["steps"]} == STEPS, report


def ends(code, pattern, flags, env, _start):
    verdict = check(code, *flags, env=env).stdout.splitlines()[-1]
    assert re.fullmatch(pattern, verdict), verdict
    return verdict


def fails(pattern, *flags, env=()):
    return partial(ends, 1, rf"The check failed: {pattern}\.", flags, env)


def with_nccl(source, pattern, flags, start):
    nccl = Path(os.environ["LD_LIBRARY_PATH"].split(":")[0]) / "libnccl.so.2"
    with tempfile.TemporaryDirectory() as folder:
        library = compile_library(f"{folder}/wrapper.so", source, "-Wl,--no-as-needed", nccl)
        return fails(pattern, *flags, env={"RANKWARDEN_NCCL_LIBRARY": library})(start)


def hangs(start):
    """The steps before the one that hangs get twice the time that they take."""
    began = time.monotonic()
    check(0, env=NO_NCCL)
    flags = ["--timeout", f"{2 * (time.monotonic() - began) + 2:.0f}s"]
    return with_nccl(HUNG_NCCL, r"nccl \(still running at the timeout of .*\)", flags, start)


def finds_damage(_start):
    run = execute([built / "sidecar", "check::", "--ignored", "--test-threads=1"], 0)
    assert "4 passed" in run.stdout, run.stdout


def in_image(place, _start):
    """As its user, on a read-only root, with the driver put where a container runtime would."""
    ask = "import ctypes; ctypes.CDLL('libcuda.so.1'); print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", ask], text=True)
    driver = Path(re.findall(r"/\S+/libcuda\.so\S*", maps)[0]).parent
    with tarfile.open(built / "image.tar") as image, tempfile.TemporaryDirectory() as folder:
        (manifest,) = json.load(image.extractfile("manifest.json"))
        config, root = json.load(image.extractfile(manifest["Config"]))["config"], Path(folder)
        tarfile.open(fileobj=image.extractfile("layer.tar")).extractall(root, filter="tar")
        root.chmod(0o755)
        for name in ("dev", "proc", "sys", place):
            (root / name).mkdir(parents=True, exist_ok=True)
        libraries = [path for path in driver.iterdir() if DRIVER.fullmatch(path.name)]
        for library in libraries:
            shutil.copy(library, root / place)
        listing = subprocess.check_output(["ldd", *libraries], text=True)
        needed = set(re.findall(r"(\S+) =>", listing))
        assert needed <= {path.name for path in root.rglob("*")}, needed
        enter = [shutil.which("chroot"), f"--userspec={config['User']}", root]
        inside = [*config["Env"], *enter, *config["Entrypoint"], "check"]
        run = execute(["unshare", "--mount", "sh", "-c", CONFINE, root, *inside], 0)
    assert run.stdout.endswith("but skipped nccl.\n"), run.stdout
    return f"the driver needs {' '.join(sorted(needed))}\n{run.stdout}"


def cases():
    too_fast = ["--min-memory-bandwidth", 1e6, "--min-host-bandwidth", 1e6]
    slow = r"-bandwidth on GPU 0 \(.* is below 1000000.0.*"
    return {
        "passes": passes,
        "json": as_json,
        "too-few": fails(rf"gpus \(found .*, expected {count + 1}\)", "--gpus", count + 1),
        "hidden": fails(r"gpus \(.*NO_DEVICE\)", env={"CUDA_VISIBLE_DEVICES": ""}),
        "too-slow": fails(f"memory{slow}; host{slow}", *too_fast),
        "timeout": fails(r"gpus \(still running at the timeout of 1ms\)", "--timeout", "1ms"),
        "nccl-skipped": partial(ends, 0, r"The check passed .* skipped nccl\.", [], NO_NCCL),
        "nccl-required": fails(r"nccl \(cannot load NCCL .*\)", "--require-nccl", env=NO_NCCL),
        "nccl-wrong": partial(with_nccl, IDLE_NCCL, r"nccl \(.* wrong values on .*\)", []),
        "nccl-hangs": hangs,
        "damage": finds_damage,
        "image-gke": partial(in_image, "usr/local/nvidia/lib64"),
        "image-toolkit": partial(in_image, "usr/lib64"),
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    built, words = Path(sys.argv[1]).resolve(), sys.argv[2:] or [""]
    count = len(re.findall("^GPU ", execute(["nvidia-smi", "-L"], 0).stdout, re.MULTILINE))
    use_pytorchs_nccl()
    chosen = {name: case for name, case in cases().items() if any(w in name for w in words)}
    sys.exit(not run_cases(chosen.items()))

"""The shim's GPU probe, on a driver that blocks where the real one was seen to."""

import os
import subprocess
import sys

import pytest

from support.libraries import compile_library
from support.paths import ROOT
from support.waiting import PATIENCE

# Prints the state once the probe has slept for seconds, or has given up, or is blocked.
PROBE = """
import ctypes, sys, threading, time
import _rankwarden.gpu as gpu
ctypes.CDLL(sys.argv[1])
naps = []
gpu.sleep = lambda seconds: naps.append(time.sleep(seconds))
probe = gpu.GpuProbe(lambda: None)
while len(naps) < 24 and threading.active_count() > 1 and probe.state() != "blocked":
    time.sleep(0.01)
print(probe.state())
"""


@pytest.mark.parametrize(
    ("gpu", "state"),
    [
        ("idle", "free"),
        ("busy", "free"),
        ("host holds a lock", "free"),
        ("stuck", "blocked"),
        ("stuck in a copy", "blocked"),
        ("queue is full", "blocked"),
        ("captured", None),
    ],
)
def test_only_a_gpu_that_does_not_move_is_blocked(tmp_path, gpu, state):
    driver = compile_library(tmp_path / "libcuda.so.1", "cuda_driver.c", "-Wl,-soname,libcuda.so.1")
    env, shim = os.environ | {"GPU": gpu}, ROOT / "sidecar/shim"
    command = [sys.executable, "-B", "-c", PROBE, driver]
    said = subprocess.check_output(command, cwd=shim, env=env, text=True, timeout=PATIENCE)
    assert said == f"{state}\n"

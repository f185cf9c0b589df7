"""Notes the NCCL library and settings of a rank, for tests of its node.

The file lies beside the ranks' folders, so it is no part of their evidence.
"""

from __future__ import annotations

import os

from .files import RANK_DIR, SHIM

PREFIXES = ("NCCL_", "FI_", "OFI_", "UCX_", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")


def note(backend: str) -> None:
    """Raises if this process has noted them before."""
    if os.environ.get(SHIM):
        return
    # With no backend named, PyTorch takes NCCL for GPUs.
    is_nccl = "nccl" in backend or backend == "undefined"
    folder = os.path.dirname(os.environ[RANK_DIR])
    path = os.path.join(folder, f"{os.getpid()}.{'nccl' if is_nccl else 'host'}-settings")
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if is_nccl:
            import json

            variables = {name: it for name, it in os.environ.items() if name.startswith(PREFIXES)}
            json.dump({"library": _library(), "variables": variables}, file)


def _library() -> str | None:
    with open("/proc/self/maps") as maps:
        paths = (line[line.index("/") :].strip() for line in maps if "/libnccl.so" in line)
        return next(paths, None)

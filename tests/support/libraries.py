"""Shared libraries that tests load into ranks."""

import importlib.util
import os
import subprocess
from pathlib import Path

from support.paths import JOBS


def compile_library(path, source, *flags):
    """Builds a shared library from a file of jobs/, or from C text. Returns its path."""
    text = (JOBS / source).read_text() if source.endswith(".c") else source
    command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *flags]
    subprocess.run(command, input=text, text=True, check=True)
    return str(path)


def counting_plugin(folder, version):
    """Builds jobs/counting_plugin.c, which NCCL also finds by the name `counting`."""
    library = Path(folder) / "libnccl-profiler-counting.so"
    return compile_library(library, "counting_plugin.c", f"-DVERSION={version}")


def use_pytorchs_nccl():
    """Lets the programs that are started from now on find the NCCL of PyTorch's wheels."""
    (folder,) = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
    os.environ["LD_LIBRARY_PATH"] = f"{folder}/lib:{os.environ.get('LD_LIBRARY_PATH', '/lib')}"

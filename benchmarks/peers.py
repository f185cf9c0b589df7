"""The launchers that the benchmarks compare with: torchrun, and NVIDIA's ft_launcher."""

import importlib.util
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from support.system import environments, free_port

MODULES = {
    "torchrun": "torch.distributed.run",
    "ft_launcher": "nvidia_resiliency_ext.fault_tolerance.launcher",
}


def require(*packages):
    for package in packages:
        if not importlib.util.find_spec(package):
            sys.exit(f"This needs the Python package {package}.")


@contextmanager
def launched(launcher, folder, ranks, restarts, *args, env=()):
    """Runs a job on this node, with its output in the file `out`. Yields the launcher's process."""
    command = [sys.executable, "-m", MODULES[launcher], "--nnodes=1", f"--nproc-per-node={ranks}"]
    command += [f"--max-restarts={restarts}", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=is_host=1"]
    own = {"GLOO_SOCKET_IFNAME": "lo", "OTEL_SDK_DISABLED": "true", "TEST_RUN": str(folder)}
    own["PYTHON_EXEC"] = sys.executable
    if launcher == "torchrun":
        # Otherwise a second attempt reads the first one's keys.
        own["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with Path(folder, "out").open("wb") as out:
        process = subprocess.Popen(
            [*command, *map(str, args)],
            **{"cwd": folder, "env": os.environ | own | dict(env), "stdout": out, "stderr": out},
        )
    try:
        yield process
    except BaseException:
        print(Path(folder, "out").read_text(errors="replace")[-3000:], file=sys.stderr)
        raise
    finally:
        process.kill()
        process.wait()
        for pid, its in environments().items():
            if its.get("TEST_RUN") == str(folder):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

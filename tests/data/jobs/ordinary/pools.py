"""Pools of processes and of threads, and a shell command."""

import multiprocessing
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from common import say

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            say(method, pool.map(abs, [-1, -2]))
    say(subprocess.check_output(["echo", "a b"]))
    ThreadPoolExecutor().submit(lambda: (time.sleep(1), say("after the script")))

"""Prints a line for each SIGUSR1, and ends at SIGUSR2. It needs no PyTorch."""

import os
import signal

awaited = {signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
task = os.environ["SLURM_PROCID"]
os.write(1, f"task {task} is ready in {os.environ['SLURM_TASK_PID']}\n".encode())
while signal.sigwait(awaited) == signal.SIGUSR1:
    os.write(1, f"task {task} got SIGUSR1\n".encode())

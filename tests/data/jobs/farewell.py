"""Runs until SIGTERM, and then writes a checkpoint that needs every rank. Attempt 3 just ends."""

import os
import shutil
import signal
import socket

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
server = socket.create_server(master) if rank == 0 else None
print(f"attempt {attempt} runs with {shutil.disk_usage('/dev/shm').total >> 20} MiB")
if attempt < 3:
    signal.sigwait([signal.SIGTERM])
    if server:
        peers = [server.accept()[0] for _ in range(size - 1)]
        print(f"attempt {attempt} saved the shards of {size} ranks")
    else:
        socket.create_connection(master).recv(1)

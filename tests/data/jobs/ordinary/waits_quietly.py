"""Rank 0 waits for a reward server and then for a lock, for long enough to be named."""

import fcntl
import http.server
import threading
import time
import urllib.request
from datetime import timedelta

import torch.distributed as dist
from common import RANK, say


class Slow(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(4)
        self.send_response_only(200)
        self.end_headers()


dist.init_process_group("gloo", timeout=timedelta(hours=3))
dist.barrier()
if RANK == 0:
    server = http.server.HTTPServer(("127.0.0.1", 0), Slow)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    say(urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}").status)
    with open("lock", "w") as held, open("lock") as wanted:
        fcntl.flock(held, fcntl.LOCK_EX)
        threading.Timer(4, held.close).start()
        fcntl.flock(wanted, fcntl.LOCK_EX)
dist.barrier()
say("done")
dist.destroy_process_group()

"""The same with nohup, in the process group of the rank."""

# flags: --nproc-per-node 1

import os

wait = "while kill -0 $(cat ../launcher) 2>/dev/null; do sleep 0.1; done"
os.system(f"nohup sh -c '{wait}; echo ok' >uploaded 2>&1 &")

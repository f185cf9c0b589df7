"""An upload is handed to a process that outlives the launcher, and prints."""

# flags: --nproc-per-node 1

import subprocess

wait = "while kill -0 $(cat ../launcher) 2>/dev/null; do sleep 0.1; done"
subprocess.Popen(f"{wait}; echo uploading; echo ok >uploaded", shell=True, start_new_session=True)

"""`rankwarden run` with health pages that are damaged."""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path

from support.waiting import wait_for

JOB = "echo $RANKWARDEN_RANK_DIR; until [ -e done ]; do sleep 0.05; done"


def open_files(pid):
    found = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(descriptor.readlink())
    return found


def test_a_page_that_is_truncated_or_a_pipe_harms_nobody(start):
    run = start("run", "--", "sh", "-c", JOB)
    folder = Path(wait_for(lambda: run.out.strip(), "the rank"))
    os.mkfifo(folder / "pipe.page")
    page = folder / "own.page"
    page.write_bytes(struct.pack("8s3Q", b"RWHEALTH", 1, 0, 1).ljust(1 << 17, b"\0"))
    wait_for(lambda: page in open_files(run.process.pid), "the agent to open the page")
    os.truncate(page, 0)
    # The agent reads it five times a second.
    time.sleep(1)
    (run.folder / "done").touch()
    assert run.finish().incidents == []

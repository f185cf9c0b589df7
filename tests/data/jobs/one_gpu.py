"""Lets the ranks of a job share the first GPU."""

import os


def share():
    """Call it before the first group is made. NCCL then takes each rank for a host of its own."""
    rank = int(os.environ["RANK"])
    ras_port = int(os.environ.get("RAS_PORT", 28028)) + rank
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_RAS_ADDR=f"localhost:{ras_port}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # Frameworks choose their device by it, and so does PyTorch from 2.15.
    os.environ["LOCAL_RANK"] = "0"

"""forks.py N SCRIPT [ARGS...]: imports PyTorch once, and forks N ranks that run the script.

When one fails, the others get SIGTERM from here, as under `mp.spawn` or torchrun.
"""

import gc
import os
import runpy
import sys

import torch._dynamo
import torch.multiprocessing


def run_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    runpy.run_path(sys.argv[0], run_name="__main__")


_, size, *sys.argv = sys.argv
if "trainer" in sys.argv[0]:
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401
if {"--kind=hsdp", "--kind=fsdp"} & set(sys.argv):
    import torch.distributed.fsdp
# A collection in a rank would copy the pages of all imported objects.
gc.freeze()
torch.set_num_threads(1)
torch.multiprocessing.start_processes(run_rank, nprocs=int(size), start_method="fork")

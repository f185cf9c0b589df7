"""Times NCCL's work on one GPU whenever it is asked to, for benchmarks/overhead.py.

    timed.py (sockets | memory | kernels | graph)

For each line in the pipe `go-RANK` it writes a line of JSON to `done-RANK`: whether the plugin
records this process, and each measure's microseconds.
"""

import ctypes as c
import json
import os
import sys
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import one_gpu

IN_A_GRAPH = 8
SUM, FLOAT32, RELAXED_CAPTURE = 0, 7, 2


class UniqueId(c.Structure):
    _fields_ = [("bytes", c.c_char * 128)]


def seconds(action, waits=True):
    torch.cuda.synchronize()
    began = time.perf_counter()
    action()
    if waits:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def each_of(count, action, batches, waits=True):
    """The seconds of one action, from the median batch."""
    batch = lambda: [action() for _ in range(count)]
    return median(seconds(batch, waits) for _ in range(batches)) / count


def two_processes():
    """PyTorch's own calls. The processes take turns on the GPU, which hides small costs there."""
    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    layers = (torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16) for _ in range(8))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    data = torch.ones(1 << 17, 1024, device="cuda", dtype=torch.bfloat16)
    small = torch.zeros(1024, device="cuda")
    step, reduce = lambda: model(data).sum().backward(), lambda: dist.all_reduce(small)
    seconds(lambda: [step(), step(), reduce()])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(IN_A_GRAPH):
            reduce()
    return {
        "DDP step": lambda: each_of(1, step, 5),
        "All-reduce of 4 KiB": lambda: each_of(8, reduce, 1),
        "The same, calling thread": lambda: each_of(8, reduce, 4, waits=False),
        "The same, in a graph": lambda: each_of(1, graph.replay, 2) / IN_A_GRAPH,
    }


def captured(streams, action):
    """Captures a graph from each stream at once. Returns a function that launches them all."""
    cuda, graphs = c.CDLL("libcuda.so.1"), [c.c_void_p() for _ in streams]
    for stream in streams:
        assert cuda.cuStreamBeginCapture_v2(stream, RELAXED_CAPTURE) == 0
    action()
    for stream, graph in zip(streams, graphs, strict=True):
        assert cuda.cuStreamEndCapture(stream, c.byref(graph)) == 0
    launches = [(c.c_void_p(), stream) for stream in streams]
    for graph, (executable, stream) in zip(graphs, launches, strict=True):
        assert cuda.cuGraphInstantiateWithFlags(c.byref(executable), graph, c.c_ulonglong(0)) == 0
        assert cuda.cuGraphUpload(executable, stream) == 0

    def replay():
        for launch in launches:
            assert cuda.cuGraphLaunch(*launch) == 0

    return replay


def one_process(in_a_graph):
    """Two ranks in one CUDA context, whose kernels run at the same time as those of two GPUs do."""
    nccl, comms = c.CDLL("libnccl.so.2"), [c.c_void_p(), c.c_void_p()]
    pointer, number = c.c_void_p, c.c_int
    nccl.ncclAllReduce.argtypes = [pointer, pointer, c.c_size_t, number, number, pointer, pointer]
    streams = [torch.cuda.Stream() for _ in comms]
    buffers = [torch.ones(1 << 18, device="cuda") for _ in comms]
    # A kernel that is first loaded while NCCL's run could wait for them forever.
    seconds(lambda: torch.cuda._sleep(1))
    assert nccl.ncclGetUniqueId(c.byref(unique_id := UniqueId())) == 0
    nccl.ncclGroupStart()
    for rank, comm in enumerate(comms):
        nccl.ncclCommInitRank(c.byref(comm), len(comms), unique_id, rank)
    assert nccl.ncclGroupEnd() == 0
    handles = [pointer(stream.cuda_stream) for stream in streams]
    ranks = list(zip([it.data_ptr() for it in buffers], comms, handles, strict=True))

    def reduce(count):
        nccl.ncclGroupStart()
        for buffer, comm, stream in ranks:
            nccl.ncclAllReduce(buffer, buffer, count, FLOAT32, SUM, comm, stream)
        assert nccl.ncclGroupEnd() == 0

    def on_the_gpu(count, calls=100):
        """The calls queue up behind a kernel of 10 ms, so the host's time does not count."""
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(2 * 10**7)
        began.record(streams[0])
        for _ in range(calls):
            reduce(count)
        ended.record(streams[0])
        torch.cuda.synchronize()
        return began.elapsed_time(ended) / 1e3 / calls

    seconds(lambda: reduce(1 << 18))
    assert all(buffer.cpu().eq(2).all() for buffer in buffers)
    seconds(lambda: reduce(1024))
    if not in_a_graph:
        return {
            "All-reduce of 4 KiB": lambda: on_the_gpu(1024),
            "All-reduce of 1 MiB": lambda: on_the_gpu(1 << 18),
            "4 KiB, calling thread": lambda: each_of(16, lambda: reduce(1024), 9, waits=False) / 2,
        }
    replay = captured(handles, lambda: [reduce(1024) for _ in range(IN_A_GRAPH)])
    return {"All-reduce of 4 KiB": lambda: each_of(10, replay, 3) / IN_A_GRAPH}


part, rank = sys.argv[1], os.environ["RANK"]
one_gpu.share()
if part != "sockets":
    del os.environ["NCCL_HOSTID"]
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0")
if part in ("kernels", "graph"):
    # The two ranks' kernels must fit on the GPU together, and must not share a queue.
    os.environ.update(NCCL_MAX_CTAS="16", CUDA_DEVICE_MAX_CONNECTIONS="32")
    measures = one_process(in_a_graph=part == "graph")
else:
    measures = two_processes()
with open(f"go-{rank}") as orders, open(f"done-{rank}", "w") as results:
    for _ in orders:
        times = {name: measure() * 1e6 for name, measure in measures.items()}
        is_recorded = any(Path(os.environ.get("RANKWARDEN_RANK_DIR", "")).glob("*.page"))
        print(json.dumps([is_recorded, times]), file=results, flush=True)

"""One rank that plays a recording of NCCL's callbacks into the plugin's C entry points.

    replay.py FOLDER ABI

The structs follow NCCL's profiler headers and share nothing with the plugin's own. A rank whose
recording ends without `finalize` was hanging, and hangs here too. With
GPUS_PER_PROCESS, one process plays several ranks. With REAL_TIME, it keeps the recorded delays
and then stays. A `truth.json` can name the interface's version, which then replaces ABI, the
version of NCCL that the plugin is to find, and a watch level.

Scripted cases can add to a line: `captured=1` for an operation of a CUDA graph, `fused=1` for a
broadcast that shows only as a call, `kernels=N` where NCCL claims no channels, and `for=RANK` for a
send that is relayed.
"""

import ctypes as c
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from pathlib import Path

folder = Path(sys.argv[1])
truth = json.loads(file.read_text()) if (file := folder / "truth.json").exists() else {}
abi = truth.get("interface", int(sys.argv[2]))
GROUP, COLL, P2P, PROXY_OP, PROXY_STEP, KERNEL = 1, 2, 4, 8, 16, 64
API_OF = {COLL: 1 << 9, P2P: 1 << 10}
KERNEL_STOP = 22
# The states of a step, in their order: by whether it sends.
STATES = {1: [8, 20, 9], 0: [10, 11, 12]}
STEP_BYTES = 1000
ptr, text, i32, u8, u64 = c.c_void_p, c.c_char_p, c.c_int, c.c_uint8, c.c_uint64


def struct(base=c.Structure, **fields):
    return type("Struct", (base,), {"_fields_": list(fields.items())})


def pose_as_nccl(version):
    """Returns a logging function, in a library whose `ncclGetVersion` gives `version`."""
    major, minor, patch = map(int, version.split("."))
    source = f"int ncclGetVersion(int *it) {{ *it = {major}{minor:02}{patch:02}; return 0; }}"
    source += "void logger(void) {}"
    with tempfile.TemporaryDirectory() as scratch:
        library = f"{scratch}/libnccl.so.2"
        command = ["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return c.cast(c.CDLL(library).logger, ptr)


logger = pose_as_nccl(truth["nccl"]) if "nccl" in truth else None
if "level" in truth:
    os.environ.setdefault("RANKWARDEN_WATCH_LEVEL", truth["level"])

Coll = struct(
    seq=u64, func=text, send=ptr, recv=ptr, count=u64, root=i32, datatype=text, channels=u8,
    warps=u8, algo=text, proto=text, group=ptr,
)  # fmt: skip
P2p = struct(func=text, buffer=ptr, datatype=text, count=u64, peer=i32, channels=u8, group=ptr)
ProxyOp = struct(pid=i32, channel=u8, peer=i32, steps=i32, chunk=i32, send=i32)
CollApi = struct(func=text, count=u64, datatype=text, root=i32, stream=ptr, captured=c.c_bool)
P2pApi = struct(func=text, count=u64, datatype=text, stream=ptr, captured=c.c_bool)
Details = struct(
    c.Union,
    coll_api=CollApi,
    p2p_api=P2pApi,
    coll=Coll,
    p2p=P2p,
    proxy=ProxyOp,
    step=i32,
    room=u8 * ({4: 104, 5: 112, 6: 112, 7: 136}[abi] - 24),
)
Descriptor = struct(type=u8 if abi == 4 else u64, parent=ptr, rank=i32, details=Details)
init_arguments = (ptr, ptr, text, u64) if abi == 4 else (ptr, u64, ptr, text)
Profiler = struct(
    name=text,
    init=c.CFUNCTYPE(i32, *init_arguments, i32, i32, i32, ptr),
    start=c.CFUNCTYPE(i32, ptr, ptr, ptr),
    stop=c.CFUNCTYPE(i32, ptr),
    state=c.CFUNCTYPE(i32, ptr, i32, ptr),
    finalize=c.CFUNCTYPE(i32, ptr),
)
plugin = Profiler.in_dll(c.CDLL(os.environ["NCCL_PROFILER_PLUGIN"]), f"ncclProfiler_v{abi}")
assert plugin.name == b"rankwarden"
mask = i32()
contexts = {}
# For each communicator, the handles of operations once for each channel that has yet to start or
# stop. A recording gives a kernel's parent only by its sequence number, so the oldest is taken.
unstarted, running = defaultdict(deque), defaultdict(deque)
# The latest operation with each number, and each transfer's handle and steps. A recording has no
# channels, so an event goes to the first transfer that it fits.
operations, transfers = {}, defaultdict(list)


def start(comm, kind, parent=None, origin=0, **details):
    descriptor = Descriptor(rank=origin)
    c.memset(c.byref(descriptor), 0xAB, 8)  # version 4 leaves the padding after `type` unset
    descriptor.type, descriptor.parent, descriptor.details = kind, parent, Details(**details)
    handle = ptr()
    assert plugin.start(contexts[comm], c.byref(handle), c.byref(descriptor)) == 0 and handle
    return handle


def call(comm, kind, op, is_captured):
    if kind == P2P:
        return start(comm, API_OF[kind], p2p_api=P2pApi(op.func, captured=is_captured))
    details = CollApi(op.func, op.count, op.datatype, op.root, captured=is_captured)
    return start(comm, API_OF[kind], coll_api=details)


def enqueue(comm, kind, seq, fields, **details):
    (op,), group = details.values(), start(comm, GROUP)
    channels, parents = int(fields.get("kernels", op.channels)), [group]
    if abi > 4:
        parents.append(call(comm, kind, op, "captured" in fields))
        op.group = group
    if "fused" in fields:
        return
    handle = start(comm, kind, parents[-1], **details)
    assert all(plugin.stop(event) == 0 for event in [handle, *reversed(parents)])
    operations[comm, seq] = handle
    unstarted[comm, seq].extend([handle] * channels)


def play_network(event, comm, seq, fields):
    peer, send, step = (int(fields.get(name, 0)) for name in ("peer", "send", "step"))
    open_ones = transfers[comm, seq, peer, send]
    if event == "proxy+":
        pid, origin = (1, int(fields["for"])) if "for" in fields else (os.getpid(), 0)
        op = ProxyOp(pid, len(open_ones), peer, int(fields["steps"]), 0, send)
        open_ones.append((start(comm, PROXY_OP, operations.get((comm, seq)), origin, proxy=op), {}))
    elif event == "proxy-":
        ended = max(open_ones, key=lambda one: sum(at == 3 for _, at in one[1].values()))
        open_ones.remove(ended)
        assert plugin.stop(ended[0]) == 0
    else:
        now = 3 if event == "step-" else STATES[send].index(int(fields["state"]))
        fitting = (one for one in open_ones if one[1].get(step, (None, -1))[1] == now - 1)
        parent, steps = next(fitting, (None, None))
        if parent is None:
            return  # state 20 again
        handle = steps[step][0] if now else start(comm, PROXY_STEP, parent, step=step)
        steps[step] = handle, now
        if event == "step-":
            assert plugin.stop(handle) == 0
        for _ in range(2 if event == "step" else 0):
            assert plugin.state(handle, int(fields["state"]), c.byref(u64(STEP_BYTES))) == 0


def play(rank, event, words, fields):
    comm, seq, channels = (
        (fields["comm"], rank),
        int(fields.get("seq", 0)),
        int(fields.get("nch", 0)),
    )
    if event == "init":
        context, number = ptr(), int(fields["comm"], 16)
        middle = (c.byref(mask), None, number) if abi == 4 else (number, c.byref(mask), None)
        sizes = [int(fields[name]) for name in ("nodes", "n", "rank")]
        assert plugin.init(c.byref(context), *middle, *sizes, logger) == 0 and context
        contexts[comm] = context
    elif event == "finalize":
        assert plugin.finalize(contexts.pop(comm)) == 0
    elif event == "coll" and mask.value & COLL:
        count, root = int(fields["count"]), int(fields["root"])
        coll = Coll(seq, words[0], None, None, count, root, words[1], channels)
        coll.algo = fields.get("algo", "RING").encode()
        enqueue(comm, COLL, seq, fields, coll=coll)
    elif event == "p2p" and mask.value & P2P:
        p2p = P2p(
            words[0], None, b"ncclFloat32", int(fields["count"]), int(fields["peer"]), channels
        )
        enqueue(comm, P2P, 0, fields, p2p=p2p)
    elif event == "kernel+" and mask.value & KERNEL:
        running[comm, seq].append(start(comm, KERNEL, unstarted[comm, seq].popleft()))
    elif event == "kernel-" and mask.value & KERNEL:
        handle = running[comm, seq].popleft()
        assert plugin.state(handle, KERNEL_STOP, None) == plugin.stop(handle) == 0
    elif event.startswith(("proxy", "step")) and mask.value & PROXY_STEP:
        play_network(event, comm, seq, fields)


rank, gpus = os.environ["RANK"], int(os.environ.get("GPUS_PER_PROCESS", 1))
recorded = range(int(rank) * gpus, (int(rank) + 1) * gpus)
lines = [(n, line) for n in recorded for line in (folder / f"rank{n}.events").open()]
lines.sort(key=lambda pair: float(pair[1].split()[0]))
offset = time.monotonic() - float(lines[0][1].split()[0])
for number, line in lines:
    at, _, event, *rest = line.split()
    if "REAL_TIME" in os.environ:
        time.sleep(max(0, float(at) + offset - time.monotonic()))
    fields = dict(word.split("=") for word in rest if "=" in word)
    play(number, event, [word.encode() for word in rest if "=" not in word], fields)
if "REAL_TIME" in os.environ:
    time.sleep(999)
if contexts:
    if os.environ.get("STOP_RANK") == rank:
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(999)

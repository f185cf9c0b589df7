# What lines of logs mean. docs/reference/log-rules.md describes the format. The first rule that fits wins.
rules:
  # Launchers and schedulers
  - {name: launcher-report, means: harmless, any: [ChildFailedError, ProcessRaisedException]}
  - name: rankwarden-hang
    means: hang
    fatal: true
    any: [" ended, absent: ", " ended, frozen: ", " ended, deadlock: ", " ended, gpu-stuck: ", " ended, link: "]
    with: ["rankwarden: attempt "]
    advice: analyze the evidence folder that rankwarden has saved, which shows more than the log
  - {name: rankwarden-mismatch, means: mismatch, fatal: true, any: [" ended, mismatch: "], with: ["rankwarden: attempt "]}
  - name: slurm-preemption
    means: evicted
    any: [DUE TO PREEMPTION, DUE TO NODE FAILURE, DUE TO JOB REQUEUE]
    with: [CANCELLED AT]
  - name: slurm-time-limit
    means: time-limit
    any: [DUE TO TIME LIMIT, "PBS: job killed: walltime", "TERM_RUNLIMIT: job killed"]
    advice: >-
      the job reached its time limit; check that it had not hung, which logs without timestamps do not
      show; if it was still working, ask for more time, or checkpoint before the limit
  - {name: slurm-cancelled, means: terminated, any: [CANCELLED AT], with: ["*** "]}
  - {name: lsf-preemption, means: evicted, any: ["TERM_PREEMPT: job killed"]}
  - {name: lsf-cancelled, means: terminated, any: ["TERM_OWNER: job killed", "TERM_ADMIN: job killed"]}
  - name: launcher-interrupted
    means: terminated
    any: [Received 2 death signal, SIGINT death signal, Main process received SIGINT]
    advice: the job got SIGINT, as from Ctrl-C
  - name: launcher-signalled
    means: terminated
    any: ["death signal, shutting down workers", "SignalException: Process", Main process received SIG]
  - {name: lightning-signalled, means: terminated, any: [Detected KeyboardInterrupt, "] Received SIGTERM: 15"]}
  - {name: interrupted, means: interrupted, any: [KeyboardInterrupt], advice: "the job got SIGINT, as from Ctrl-C"}
  - name: slurm-oom
    means: host-memory
    fatal: true
    any:
      - oom_kill event
      - oom-kill event
      - Exceeded job memory limit
      - "State: OUT_OF_MEMORY"
      - has been killed by the OOM killer
      - has exceeded memory allocation on node
      - "PBS: job killed: mem "
      - "PBS: job killed: vmem "
      - "TERM_MEMLIMIT: job killed"

  # Hardware
  - name: nvlink-error
    means: nvlink
    any: [uncorrectable NVLink error, cudaErrorNvlinkUncorrectable, CUDA_ERROR_NVLINK_UNCORRECTABLE]
  - name: ecc-error
    means: gpu-fault
    any: [uncorrectable ECC error, cudaErrorECCUncorrectable, CUDA_ERROR_ECC_UNCORRECTABLE]
  - {name: rocm-ecc, means: gpu-fault, fatal: true, any: [RAM ECC failure], with: [by GPU node]}
  - {name: gpu-lost, means: gpu-fault, any: [GPU is lost, GPU requires reset]}
  # Only the CUDA error of this message says whose fault it is.
  - name: sharp-slots
    means: config
    any: ["CUDA error 2 ", "'out of memory'"]
    with: [Failed to bind NVLink SHARP]
    advice: the NVSwitches have no multicast slot left; create fewer process groups, or set NCCL_NVLS_ENABLE=0
  - name: sharp-not-ready
    means: cuda-error
    any: [CUDA error 802, system not yet initialized]
    with: [Failed to bind NVLink SHARP]
    advice: Fabric Manager did not answer in time, which can be temporary; if it happens again, read its log
  - name: sharp-broken
    means: gpu-fault
    any: [CUDA error 401]
    with: [Failed to bind NVLink SHARP]
    advice: check Fabric Manager and the NVSwitches of the node; NCCL_NVLS_ENABLE=0 disables NVLink SHARP
  - name: sharp-other
    means: cuda-error
    any: [Failed to bind NVLink SHARP]
    advice: read Fabric Manager's log; NCCL_NVLS_ENABLE=0 disables NVLink SHARP
  # CUDA cannot start. In NCCL's words it has started, and Fabric Manager may only have been slow.
  - name: fabric-manager
    means: gpu-fault
    any: [system not yet initialized]
    unless: [Cuda failure, "CUDA error 802 '"]
    advice: check Fabric Manager and the NVSwitches of the node
  - name: driver-mismatch
    means: driver
    any:
      - Driver/library version mismatch
      - unsupported display driver / cuda driver combination
      - forward compatibility was attempted on non supported HW
      - CUDA driver version is insufficient
      - NVIDIA driver on your system is too old
  - name: port-error
    means: port
    any: [port error]
    with: [NET/IB]
  - {name: nic-error, means: port, any: [async fatal event], with: [NET/IB], unless: [QP]}

  # Set-up
  - name: shared-memory
    means: config
    any:
      - Error while creating shared memory segment
      - failed to extend /dev/shm
      - insufficient shared memory
      - out of shared memory
      - posix_fallocate failed
    advice: "/dev/shm is too small; mount an emptyDir with medium: Memory there, or raise --shm-size"
  - name: duplicate-gpu
    means: config
    any: [Duplicate GPU detected, are using the same GPU, ranks using the same GPU]
    advice: give each rank its own GPU, with torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
  - {name: same-gpu, means: config, any: [using the same GPU], with: [NCCL WARN]}
  - name: no-such-gpu
    means: config
    any: [invalid device ordinal]
    advice: more ranks were started on a node than it has visible GPUs
  - name: wrong-build
    means: config
    any: [no kernel image is available, Mismatched NCCL version, doesn't have NCCL built in, device kernel image is invalid]
    advice: run the same image on every node, built for their GPUs
  - name: no-interface
    means: config
    any:
      - no socket interface found
      - "NET/Socket : no interface found"
      - Failed to initialize any NET
      - "Unable to find address for:"
      - is neither AF_INET
    advice: set NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME for Gloo) to an interface that exists where the ranks run
  - name: no-mpi-transport
    means: config
    fatal: true
    any: [MPI processes are unable to reach each other]
    advice: check the btl and pml settings of mpirun, and that each node has the interfaces that they name
  - name: no-mpi-slots
    means: config
    fatal: true
    any: [There are not enough slots available]
    advice: start fewer ranks, or give the hosts more slots
  - name: bad-command-line
    means: config
    fatal: true
    any:
      - ": error: unrecognized arguments"
      - ": error: the following arguments are required"
      - ": error: argument "
  - name: no-gpus
    means: config
    any: [no GPU resources available, Torch not compiled with CUDA]
    advice: ask the scheduler for GPUs, and use a build of PyTorch that is made for them
  - name: wrong-ranks
    means: config
    any: [has already checked in, mismatch in info from procs, mismatch in rank count from procs]
    advice: check that WORLD_SIZE is the same everywhere, and that no two processes have one RANK
  - {name: launcher-in-each-rank, means: config, any: [the command starts a launcher in each rank]}
  - name: missing-variable
    means: config
    any: ["expected, but not set"]
    with: [environment variable]
  - name: memlock
    means: config
    any: [Call to ibv_reg_mr, Call to ibv_create_cq failed, Call to ibv_create_qp failed]
    with: [failed]
    advice: allow unlimited locked memory (ulimit -l, or the IPC_LOCK capability)
  - name: bad-gid
    means: config
    any: [ibv_modify_qp failed]
    unless: [timed out]
    advice: check NCCL_IB_GID_INDEX and NCCL_IB_HCA
  - name: profiler-mask
    means: config
    any: [Proxy append out of bounds]
    advice: NCCL 2.27 fails with kernel events; use the watch level light

  # The program
  - name: ray-memory-monitor
    means: host-memory
    any: [due to the node running low on memory, killed due to memory pressure, RayOutOfMemoryError]
  - name: host-allocation
    means: host-memory
    any: ["DefaultCPUAllocator:", "std::bad_alloc", MemoryError, "[Errno 12]", UR_RESULT_ERROR_OUT_OF_HOST_MEMORY]
    unless: [OutOfMemoryError]
  # torch_npu logs the errors of its queue of operations with this file name, and then ends the process.
  - {name: npu-queue-memory, means: out-of-memory, fatal: true, any: [NPU out of memory], with: [compiler_depend.ts]}
  - name: gpu-memory
    means: out-of-memory
    any:
      - CUDA out of memory
      - HIP out of memory
      - "CUDA error: out of memory"
      - "[CUDA]: out of memory"
      - torch.OutOfMemoryError
      - cuda.OutOfMemoryError
      - CUDA_ERROR_OUT_OF_MEMORY
      - CUBLAS_STATUS_ALLOC_FAILED
      - "RESOURCE_EXHAUSTED: Out of memory"
      - Failed to CUDA calloc
      - "'out of memory'"
      - "HIP error: out of memory"
      - NPU out of memory
      - XPU out of memory
      - MPS backend out of memory
      - UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
      - HSA_STATUS_ERROR_OUT_OF_RESOURCES
      - Ran out of memory in memory space
      - "RESOURCE_EXHAUSTED: Error allocating"
      - "RESOURCE_EXHAUSTED: Error loading program"
      - "RESOURCE_EXHAUSTED: Failed to allocate"
      - "Resource exhausted: Out of memory"
      - OOM when allocating tensor
    advice: lower the batch size or the sequence length, or shard or recompute more
  - name: kv-cache-memory
    means: out-of-memory
    any:
      - No available memory for the cache blocks
      - larger than the maximum number of tokens that can be stored in KV cache
      - larger than the available KV cache
      - on startup is less than
      - Not enough memory. Please try to increase
      - leave no GPU memory for the KV cache
      - out of memory. Try to lower your batch size
    advice: change the share of GPU memory that the server may use, or lower its context length
  - {name: stopped-on-nan, means: nan, fatal: true, any: ["Loss is nan, stopping training"]}
  - name: not-a-number
    means: nan
    any:
      - found NaN
      - NaN found
      - NaN detected
      - NaN in local
      - NaN loss
      - loss is NaN
      - loss became NaN
      - non-finite loss
      - loss is not finite
      - is non-finite
      - returned nan values
      - Unexpected result nan
      - "!isnan("
      - loss scale already at minimum
    advice: resume from a checkpoint from before the loss rose; if one rank keeps finding it first, test its GPU
  - name: device-assert
    means: cuda-error
    any: [device-side assert triggered]
    advice: an index is probably out of range; CUDA_LAUNCH_BLOCKING=1 shows the line
  - name: rocm-fault
    means: cuda-error
    fatal: true
    any: [Memory access fault by GPU, "aborting with error : HSA_STATUS_ERROR"]
    advice: a kernel used a bad address or instruction; AMD_SERIALIZE_KERNEL=3 shows the line that started it
  - {name: rocm-hang, means: gpu-stuck, fatal: true, any: [HW Exception by GPU]}
  - name: npu-kernel-error
    means: cuda-error
    any:
      - aicore error exception
      - aivec error exception
      - Aicore kernel execute failed
      - error code is 507011
      - error code is 507015
      - error code is 507035
    advice: the NPU reports errors late; ASCEND_LAUNCH_BLOCKING=1 shows the line that caused this one
  - name: cuda-error
    means: cuda-error
    any:
      - "CUDA error:"
      - "HIP error:"
      - Cuda failure
      - illegal memory access
      - unspecified launch failure
      - CUDA_ERROR_ILLEGAL
      - CUDA_ERROR_LAUNCH_FAILED
      - CUDNN_STATUS_EXECUTION_FAILED
      - UR_RESULT_ERROR_DEVICE_LOST
    advice: CUDA reports errors late; CUDA_LAUNCH_BLOCKING=1 shows the line that caused this one
  - {name: nccl2-cuda, means: cuda-error, any: [unhandled cuda error], with: [nccl hit async error]}
  - name: watchdog-stuck
    means: gpu-stuck
    fatal: true
    any: [watchdog got stuck for, Heartbeat monitor timed out]

  # Communication
  - name: disagreement
    means: mismatch
    any:
      - op.preamble.length <= op.nbytes
      - Detected mismatch between collectives
      - DDP expects same model across all ranks
  - {name: truncated, means: mismatch, any: [message truncated], with: [received]}
  - {name: nccl-truncated, means: mismatch, any: [message truncated], with: [nccl]}
  - name: rdma-flushed
    means: lost-peer
    any: ["status=5 ", "with error 5,", IBV_WC_WR_FLUSH_ERR]
    with: [Got completion]
  - name: rdma-completion
    means: link
    any: [Got completion from peer, Got completion with error, ibv_modify_qp failed, async fatal event]
    advice: check the ports, cables and switches between the two nodes; NCCL_IB_TIMEOUT=22 tolerates short outages
  - {name: efa-completion, means: link, any: [completed with error], with: [NET/OFI]}
  - name: unreachable
    means: link
    any: [No route to host, Network is unreachable, Connection timed out]
    with: [socket, connect]
    unless: [c10d, socket.cpp, TCPStore, urllib, http, "[Errno"]
  - name: watchdog-timeout
    means: timeout
    fatal: true
    any: [Watchdog caught collective operation timeout, Caught collective operation timeout]
  - name: nccl2-abort
    means: timeout
    fatal: true
    any: [Operation timed out after, "due to timeout - "]
    with: ["[TC]"]
  - name: nccl2-timeout
    means: timeout
    any: [Operation timed out after, NCCL operation timed out]
    with: [nccl]
  # nccl2 gives only NCCL's code, and a peer's death shows as either of two.
  - {name: nccl2-system-error, means: lost-peer, any: [unhandled system error], with: [nccl hit async error]}
  - name: deepep-host-timeout
    means: timeout
    any: ["DeepEP error: CPU recv timeout", "DeepEP error: timeout", Dispatch CPU wait exception]
  - name: deepep-timeout
    means: timeout
    traps: true
    any: [DeepEP timeout for, DeepEP timeout check failed]
  - name: deepep-kernel-timeout
    means: timeout
    traps: true
    any:
      - DeepEP dispatch
      - DeepEP combine
      - DeepEP notify
      - DeepEP hybrid
      - DeepEP RDMA sender
      - DeepEP NVLink barrier
      - DeepEP Gin barrier
      - DeepEP PP
    with: [" timeout"]
    unless: [timeout=, "timeout:"]
  - name: gloo-timeout
    means: timeout
    any: [Timed out waiting, Application timeout caused pair closure]
    with: [gloo]
  - {name: hccl-timeout, means: timeout, any: [Notify register times out, error code is 507048]}
  - {name: sglang-watchdog, means: hang, fatal: true, any: [watchdog timeout (self.watchdog_timeout], unless: [soft=True]}
  - name: vllm-timeout
    means: hang
    any: ["TimeoutError: RPC call to", Engine iteration timed out, No heartbeat received from MQLLMEngine]
  - {name: xla-rendezvous, means: timeout, fatal: true, any: [Exiting to ensure a consistent program state]}
  - {name: jax-barrier, means: timeout, any: ["DEADLINE_EXCEEDED: Barrier timed out"]}
  - {name: monitored-barrier, means: timeout, any: [monitoredBarrier]}
  - {name: late-peer, means: timeout, any: [is setting up NCCL communicator], with: [timeout]}
  - {name: lost-store, means: lost-peer, any: [is setting up NCCL communicator]}
  - name: store-timeout
    means: rendezvous
    any:
      - waiting for clients
      - client socket has timed out
      - client socket has failed to connect to any
      - Timed out initializing process group
      - RendezvousTimeoutError
    advice: check that every node started, and that MASTER_ADDR and MASTER_PORT can be reached from each
  - name: port-in-use
    means: rendezvous
    any: [server socket has failed to listen]
    advice: another process holds MASTER_PORT; end it, or choose another port
  - {name: store-wait, means: rendezvous, any: [DistStoreError, "RuntimeError: Socket Timeout"]}
  - name: gloo-lost-peer
    means: lost-peer
    any: [by peer, Broken pipe, connectFullMesh failed]
    with: [gloo]
  - name: nccl-lost-peer
    means: lost-peer
    any: [reset by peer, communicator was aborted, exceeded error retry count, Connection refused]
    with: [nccl]
  - {name: nccl-system-error, means: lost-peer, any: [unhandled system error], with: [NCCL error]}
  - name: lost-peer
    means: lost-peer
    any:
      - remote process exited or there was a network error
      - Connection closed by remote peer
      - DistNetworkError
      - RendezvousConnectionError
      - JAX distributed service detected fatal errors
      - Horovod has been shut down
      - MPI communication peer process has unexpectedly disconnected

  # Deaths with no more to say
  - {name: worker-killed, means: crashed, any: ["is killed by signal"]}
  - name: native-crash
    means: crashed
    fatal: true
    any: ["Fatal Python error: Seg", "Fatal Python error: Bus", double free or corruption, "free(): invalid", "Caught signal 11", "*** Process received signal ***"]
  - name: disk-full
    means: crashed
    any: [No space left on device, Disk quota exceeded]
    advice: free some space, or write elsewhere, before you restart
  - {name: syntax-error, means: crashed, any: ["SyntaxError: ", "IndentationError: "]}
  - {name: no-script, means: crashed, fatal: true, any: [": can't open file '"]}
  - {name: server-port, means: crashed, fatal: true, any: [error while attempting to bind on address], advice: "end the process that holds the port, or choose another"}

  # Errors that only pass another one on. They come last, as they may quote it.
  - name: job-failed
    means: wrapper
    fatal: true
    any:
      - EngineDeadError
      - EngineCore failed to start
      - EngineCore encountered a fatal error
      - Engine core initialization failed
      - Engine process failed to start
      - WorkerProc initialization failed
      - Engine loop has died
      - "is already dead, terminating server process"
      - Received sigquit from a child
      - It usually means one child failed
      - "HYDRA_FULL_ERROR=1 for a complete stack trace"
      - Job entrypoint command failed
      - "*** MPI_ERRORS_ARE_FATAL"
      - has lost communication with a remote daemon
      - unable to reliably start one or more daemons
      - Horovod detected that one or more processes exited
  - name: passed-on
    means: wrapper
    any:
      - RayTaskError
      - ActorDiedError
      - RayActorError
      - WorkerCrashedError
      - TrainingFailedError
      - "RuntimeError: Executor failed"
      - Worker failed with error
      - " in DataLoader worker process "
      - " in replica "
      - failed to import on the worker
      - The Inner error is reported as above
    with: [error]
  - {name: gave-up-waiting, means: wrapper, any: [CancelledError, queue.Empty]}
  - {name: spawned-rank-died, means: wrapper, any: [ProcessExitedException]}
  - {name: child-failed, means: wrapper, any: [CalledProcessError], with: [python]}
  - {name: checkpoint-failed, means: wrapper, any: ["CheckpointException ranks:"]}

  # Lines that look like errors, and that healthy jobs print
  - name: known-noise
    means: harmless
    any:
      - "Unable to register cu"
      - "pip's dependency resolver"
      - Failed to load image Python extension
      - going to /tmp instead
      - "resource busy: '.nfs"
  # After a broken line continuation, the shell tries to run the program's remaining flags.
  - {name: stray-flag, means: harmless, any: [": command not found"], with: [": --"]}
  - {name: monitor-killed, means: harmless, any: &monitors ["  tensorboard ", "  nvidia-smi "], with: [": line "]}

# What launchers and frameworks say about the job and its ranks. Every report that fits a line applies.
reports:
  - name: deepspeed-exit
    means: exited
    any: [exits with return code]
    captures: ['return code = (?<code>-?\d+)']
    advice: ignore the rank in DeepSpeed's line, which is its last rank and not the one that died
  - {name: deepspeed-start, means: started, any: ["WORLD INFO DICT: "]}
  - name: deepspeed-node
    means: started
    any: [num_local_procs=]
    captures: ['nnodes=(?<nodes>\d+), num_local_procs=(?<per_node>\d+), node_rank=(?<node>\d+)']
  - {name: torchrun-start, means: started, any: [Setting OMP_NUM_THREADS environment variable for each, Starting elastic_operator]}
  - name: torchrun-report
    means: run-ended
    any: [Root Cause (first observed failure)]
    lines: 5
    captures: ['host +: (?<host>[\w.-]+)', 'exitcode +: -?\d+ \(pid: (?<pid>\d+)']
  - name: rankwarden-start
    means: started
    any: ["rankwarden: starting rank", "rankwarden: starting the command", "rankwarden: starting attempt"]
  - name: rankwarden-exit
    means: exited
    any: [" ended, crashed: Rank "]
    captures: ['rankwarden: attempt \d+ ended, crashed: Rank (?<rank>\d+) (?:was killed by SIG(?<signal>\w+)|exited with code (?<code>\d+))']
  - name: rankwarden-absent
    means: late
    any: [", absent: Rank "]
    captures: ['rankwarden: attempt \d+ (?:ended|is left as it is), absent: Rank (?<ranks>\d+) ']
  - name: spawn-exit
    means: exited
    any: ["terminated with "]
    captures: ['process (?<local>\d+) terminated with (?:signal SIG(?<signal>\w+)|exit code (?<code>\d+))']
  - name: lightning-exit
    means: exited
    any: [Child process with PID]
    captures: ['(?:\[rank: (?<local>\d+)\] )?Child process with PID \d+ terminated with code (?<code>-?\d+)']
  # Open MPI and horovodrun
  - name: mpirun-exit
    means: exited
    any: [The first process to do so was]
    lines: 4
    captures: ['Process name: +(?:\[\S+,(?<rank>\d+)\]|(?<ranks>\d+)\s*$)', 'Exit code: +(?<code>\d+)']
  - name: mpirun-signal
    means: exited
    any: [noticed that process rank, exited due to process rank]
    lines: 1
    captures: ['process rank (?<rank>\d+)', 'node (?<host>[\w.-]+) (?:exit|call)', 'signal (?<signal>\d+)']
  - name: mpirun-report
    means: run-ended
    any: [noticed that process rank, exited due to process rank, The first process to do so was]
  - name: mpi-abort
    means: exited
    any: [MPI_ABORT was invoked on rank]
    lines: 2
    captures: ['on rank (?<rank>\d+) in communicator MPI_COMM_WORLD', '[Ee]rrorcode:? (?<code>\d+)']
  # MPICH calls a rank a node.
  - {name: mpich-abort, means: exited, any: [") on node "], captures: ['Abort\((?<code>\d+)\) on node (?<rank>\d+).*called MPI_Abort']}
  - name: hydra-exit
    means: exited
    any: [BAD TERMINATION OF ONE OF YOUR]
    lines: 2
    captures:
      - '(?:RANK (?<rank>\d+) )?PID (?<pid>\d+) RUNNING AT (?<host>[\w.-]+)'
      - 'KILLED BY SIGNAL: (?<signal>\d+)|EXIT (?:CODE|STATUS): (?<code>1|\d{3})\b'
      - 'EXIT CODE: (?<signal>\d{1,2})\b'
  - name: pals-exit
    means: exited
    any: [died from signal, exited with code]
    captures: ['(?<host>[\w.-]+): rank (?<rank>\d+) (?:died from signal (?<signal>\d+)|exited with code (?<code>\d+))']
  - name: shell-signal
    means: exited
    any: [Killed, Segmentation fault, Aborted, Bus error, Illegal instruction, Floating point exception]
    unless: *monitors
    captures:
      - '(?:^|line \d+: +\d+ |it/s[^\]]*\]|s/it[^\]]*\])(?<signal>Killed|Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point)(?: exception)?(?: +\(core dumped\)|  |\s*$)'
  - name: systemd-exit
    means: exited
    any: [Main process exited]
    captures: ['code=exited, status=(?<code>\d+)|code=(?:killed|dumped), status=(?<signal>\d+)']
  - {name: lsf-exit, means: exited, any: [Exited with exit code], captures: ['^Exited with exit code (?<code>\d+)\.']}
  # vLLM and SGLang number workers within one engine, so a second engine's are not ranks of the job.
  - name: vllm-worker-died
    means: exited
    any: [died unexpectedly]
    unless: [EngineCore_DP1, EngineCore_DP2, EngineCore_DP3, EngineCore_DP4, EngineCore_DP5, EngineCore_DP6, EngineCore_DP7, EngineCore_DP8, EngineCore_DP9]
    captures: ['(?:VllmWorker-(?<rank>\d+)|RayWorkerProc rank=\[(?<ranks>\d+)\]) died unexpectedly(?: \(exit code: (?<code>-?\d+))?']
  - {name: vllm-v0-worker-died, means: exited, any: ["died, exit code: "], captures: ['pid \d+ died, exit code: (?<code>-?\d+)']}
  - {name: vllm-start, means: started, any: [vLLM API server version]}
  - {name: sglang-start, means: started, any: ["server_args=ServerArgs("]}
  - name: sglang-size
    means: started
    any: ["server_args=ServerArgs("]
    with: ["pp_size=1,", "dp_size=1,"]
    captures: [' tp_size=(?<world>\d+)']
  - name: sglang-exit
    means: exited
    any: [crashed with exit code, Child process unexpectedly failed, scheduler is dead, scheduler died during]
    lines: 1
    captures: ['(?i:exit ?code):?[ =](?<code>-?\d+)']
  - {name: ray-start, means: started, any: [Started a local Ray instance]}
  - name: jax-heartbeat
    means: exited
    any: [stopped sending heartbeats, heartbeat timeout. This indicates]
    lines: 16
    captures: ['task:(?<ranks>\d+)(?:\s*$| heartbeat timeout)']

  - name: jax-barrier
    means: late
    any: [Barrier timed out]
    unless: [shutdown]
    lines: 20
    captures: ['(?:^|: ?|\] )/job:\w+/replica:\d+/task:(?<ranks>\d+)\s*$']
  - name: horovod-stall
    means: late
    any: ["Missing ranks:", "Stalled ranks:"]
    lines: 32
    captures: ['(?:^|: ?)(?<ranks>\d+)!?: \[[^\]]+\]\s*$', '\[missing ranks: (?<ranks>[\d, ]+)\]']
  - name: desync-report
    means: late
    in-group: true
    any: ["but didn't join collective", are the lagging ranks that caused]
    captures: ['\[(?<ranks>[\d, ]+)\] (?:finished collective|are the lagging ranks)']
  - name: monitored-barrier
    means: late
    in-group: true
    any: [failed to pass monitoredBarrier]
    captures: ['(?:\[Rank (?<member>\d+)\]: )?Ranks? (?<ranks>[\d, ]+) failed to pass']
  - name: unique-id
    means: late
    in-group: true
    any: [is setting up NCCL communicator]
    with: [timeout]
    captures: ['\[(?<member>\d+)\] is setting up NCCL communicator and retr\w+ ncclUniqueId from \[(?<ranks>\d+)\]']

  - name: training-finished
    means: closing
    any: [training finished, training complete, training done, finished training, training is done]
    unless: ["echo ", "print(", "not "]
  - name: finished
    means: finished
    any:
      - train_runtime
      - "`Trainer.fit` stopped: `max_"
      - Signaling Trainer to stop
      - worker group successfully finished
    unless: ["echo ", "print(", "not "]
  - {name: deepspeed-finished, means: finished, any: [exits successfully.], captures: ['Process (?<pid>\d+) exits']}
  - {name: ray-job-succeeded, means: finished, any: ["' succeeded"], with: ["Job '"]}
  - {name: lsf-succeeded, means: finished, any: [Successfully completed.], captures: ['^Successfully completed\.']}
  - name: server-shutdown
    means: shutdown
    any: ["API server: shutdown triggered", Shutting down FastAPI HTTP server, "INFO:     Shutting down", Draining requests and shutting down]

# Lines of the kernel, other than Xids.
kernel:
  - {name: off-the-bus, means: gpu-fault, any: [fallen off the bus, RmInitAdapter failed], with: [NVRM]}
  - {name: nvswitch-fatal, means: nvlink, any: [SXid], with: [", Fatal"]}
  - {name: api-mismatch, means: driver, any: ["NVRM: API mismatch"]}
  - {name: oom-killer, means: host-memory, any: [Killed process]}
  - {name: mlx-link-down, means: port, any: [": Link down"], with: [mlx]}
  - {name: mlx-cable, means: port, any: [Cable unplugged, Cable error], with: [mlx]}
  - {name: broadcom-link-down, means: port, any: [Link is Down], with: [bnxt]}
  - {name: ib-port-down, means: port, any: [Link DOWN], with: [infiniband]}

xids:
  node-fault: [46, 48, 54, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158]
  nvlink: [74, 144, 145, 146, 147, 148, 149, 150]
  application: [11, 13, 25, 31, 32, 69, 109]
  restart: [8, 68, 94]
  harmless: [43, 63, 92, 93, 121, 137]
  follows: [45, 154]

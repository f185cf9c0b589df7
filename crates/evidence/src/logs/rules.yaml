# What lines of logs mean. docs/log-rules.md describes the format. The first rule that fits wins.
rules:
  # Launchers and schedulers
  - {name: launcher-report, means: harmless, any: [ChildFailedError, ProcessRaisedException]}
  - name: slurm-preemption
    means: evicted
    any: [DUE TO PREEMPTION, DUE TO NODE FAILURE, DUE TO JOB REQUEUE]
    with: [CANCELLED AT]
  - name: slurm-time-limit
    means: evicted
    any: [DUE TO TIME LIMIT]
    advice: the job reached its time limit; ask for more time, or checkpoint before it
  - {name: slurm-cancelled, means: terminated, any: [CANCELLED AT], with: [slurmstepd]}
  - name: launcher-signalled
    means: terminated
    any: ["death signal, shutting down workers", "SignalException: Process"]
  - name: slurm-oom
    means: host-memory
    fatal: true
    any: [oom_kill event, oom-kill event]

  # Hardware
  - name: nvlink-error
    means: nvlink
    any: [uncorrectable NVLink error, cudaErrorNvlinkUncorrectable, CUDA_ERROR_NVLINK_UNCORRECTABLE]
  - name: ecc-error
    means: gpu-fault
    any: [uncorrectable ECC error, cudaErrorECCUncorrectable, CUDA_ERROR_ECC_UNCORRECTABLE]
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
    advice: Fabric Manager did not answer in time, which can pass; if it happens again, read its log
  - name: sharp-broken
    means: gpu-fault
    any: [CUDA error 401]
    with: [Failed to bind NVLink SHARP]
    advice: check Fabric Manager and the NVSwitches of the node; NCCL_NVLS_ENABLE=0 does without NVLink SHARP
  - name: sharp-other
    means: cuda-error
    any: [Failed to bind NVLink SHARP]
    advice: read Fabric Manager's log; NCCL_NVLS_ENABLE=0 does without NVLink SHARP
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
    any: [no kernel image is available, Mismatched NCCL version, doesn't have NCCL built in]
    advice: run the same image on every node, built for their GPUs
  - name: no-interface
    means: config
    any:
      - no socket interface found
      - "NET/Socket : no interface found"
      - Failed to initialize any NET
      - "Unable to find address for:"
    advice: set NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME for Gloo) to an interface that exists where the ranks run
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
  - name: host-allocation
    means: host-memory
    any: ["DefaultCPUAllocator:", "std::bad_alloc", MemoryError, "[Errno 12]"]
    unless: [OutOfMemoryError]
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
    advice: lower the batch size or the sequence length, or shard or recompute more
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
    advice: check the ports, cables and switches between the two nodes; NCCL_IB_TIMEOUT=22 rides out short outages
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
  - name: lost-peer
    means: lost-peer
    any:
      - remote process exited or there was a network error
      - Connection closed by remote peer
      - DistNetworkError
      - RendezvousConnectionError
      - JAX distributed service detected fatal errors

  # Deaths with no more to say
  - {name: worker-killed, means: crashed, any: ["is killed by signal"]}
  - name: native-crash
    means: crashed
    fatal: true
    any: ["Fatal Python error: Seg", "Fatal Python error: Bus", double free or corruption, "free(): invalid", "Caught signal 11"]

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

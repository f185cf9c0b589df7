#!/bin/sh
# Runs a rank so that several can share GPU 0: NCCL takes each for a host of its own.
export NCCL_HOSTID="host-$RANK" NCCL_RAS_ADDR="localhost:$((28028 + RANK))" LOCAL_RANK=0
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
exec "$@"

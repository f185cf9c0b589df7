#!/usr/bin/env bash
# A real Slurm with two virtual nodes on loopback, and Open MPI:
#
#   sandbox.py DIR slurm.sh COMMAND...
#
# Starts it in the sandbox, runs COMMAND with sbatch, srun and mpirun on PATH, and ends with it.
# The programs come from install_launchers in tests/install.sh. Logs are in DIR.
# PROCTRACK is how Slurm finds a task's processes: linuxproc, the default, or pgid.
set -eu -o pipefail
[[ $$ == 1 && ! -w /proc/sys/kernel/panic ]] || { echo "run this under sandbox.py" >&2; exit 1; }
dir=$PWD

start() { local log=$1; shift; "$@" </dev/null >"$dir/$log.log" 2>&1 & }

prepare_host() {
  mount -t overlay -o "lowerdir=$RANKWARDEN_TOOLS/slurm/usr:/usr" none /usr
  mount -t tmpfs none /dev/shm
  mkdir tmp
  mount --bind tmp /tmp
  printf '%s\n' '127.0.0.1 localhost login' '127.0.0.11 node-1' '127.0.0.12 node-2' >hosts
  mount --bind hosts /etc/hosts
  hostname login
  ip link set lo up
  # Slurm resolves no name on a host whose only address is 127.0.0.1.
  ip address add 127.0.0.11/8 dev lo
}

# Only the sandbox can reach it, so it needs no authentication. A job that is requeued waits for
# cred_expire seconds, and 5 is the least that Slurm takes.
configure_slurm() {
  export SLURM_CONF=$dir/slurm.conf
  mkdir state node-{1,2}
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=login
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation=$dir/state
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdSpoolDir=$dir/%n
SlurmdPidFile=$dir/%n.pid
SlurmdLogFile=$dir/%n-steps.log
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/${PROCTRACK:-linuxproc}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node-[1-2] Port=[17001-17002] CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
}

prepare_host
configure_slurm
start slurmctld /usr/sbin/slurmctld-wlm -D
until scontrol ping >/dev/null 2>&1 || ((SECONDS > 60)); do sleep 0.1; done
for node in node-1 node-2; do
  # shellcheck disable=SC2016 # the inner shell expands it
  start $node unshare --uts sh -c 'hostname "$0" && exec /usr/sbin/slurmd-wlm -D -N "$0" -d /usr/sbin/slurmstepd-wlm' $node
done
until [[ $(sinfo --noheader --format '%D %T') == '2 idle' ]]; do
  ((SECONDS < 60)) || { echo "Slurm did not start; see the logs in $dir" >&2; exit 1; }
  sleep 0.1
done

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl=self,vader OMPI_MCA_pml=ob1
export RAY_USAGE_STATS_ENABLED=0 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 RANKWARDEN_TEST_SLURM=1
# Not exec: as the first process of the sandbox, this shell reaps orphans.
"$@"
exit

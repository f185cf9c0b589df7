#!/bin/sh
# Runs its arguments as one task on each of two nodes, as Lightning's manual has it.
#SBATCH --nodes=2 --ntasks-per-node=1 --requeue --open-mode=append --output=job.out
[ ! -e report.json ] || mv report.json report-before-requeue.json
srun "$@"
echo "srun exited with $?"

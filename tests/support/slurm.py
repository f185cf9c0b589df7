"""Asks the Slurm that slurm.sh has started."""

import subprocess

# One task on each of the two nodes.
SRUN = ["srun", "--nodes=2", "--ntasks-per-node=1"]


def jobs_of(run):
    """The ids of the jobs that were submitted from this run's folder and have not ended."""
    listed = subprocess.check_output(["squeue", "--noheader", "--format=%i %Z"], text=True)
    jobs = (line.split(" ", 1) for line in listed.splitlines())
    return [job for job, folder in jobs if folder == str(run.folder)]


def scancel(run, *flags):
    for job in jobs_of(run):
        subprocess.run(["scancel", *flags, job], check=True)

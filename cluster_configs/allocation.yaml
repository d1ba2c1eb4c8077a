# For use inside a SLURM job, as in fit.sbatch: one worker for each of the job's tasks, over TLS.
# A worker's threads and memory are those of its task.
kind: allocation
wait: 10m
# interface: ib0

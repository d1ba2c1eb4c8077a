# Each worker is a SLURM job, and the scheduler runs where dkcode does. They talk over TLS.
kind: slurm
workers: 2    # or, to follow the load: {minimum: 0, maximum: 20}
threads: 1    # of each worker
memory: 2GB   # of each worker
walltime: 01:00:00  # a job that ends is replaced
wait: 6h      # for a worker, whenever there is none

# queue: batch
# account: my-project
# interface: ib0            # the network to use
# directives: [--qos=long]  # more options for sbatch
# log_directory: ~/dkcode-logs
# shared_directory: ~       # seen by every node; holds the TLS keys while the cluster runs

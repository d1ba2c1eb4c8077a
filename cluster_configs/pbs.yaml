# Each worker is a PBS job. The keys are those of slurm.yaml.
kind: pbs
workers: {minimum: 0, maximum: 20}  # or a count
threads: 4    # of each worker
memory: 8GB   # of each worker
walltime: 01:00:00
wait: 6h
directives: [-V]  # passes this shell's environment on to the jobs

# queue: workq
# account: my-project
# interface: ib0

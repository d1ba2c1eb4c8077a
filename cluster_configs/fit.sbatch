#!/bin/bash
# A whole fit inside one allocation. Near its time limit it saves, and requeues itself.
#   sbatch cluster_configs/fit.sbatch kmeans data.zarr -k 256 -o model.npz \
#       --cluster cluster_configs/allocation.yaml
# Submit it from a shell in which `dkcode` runs. Options before the script's name replace these:
#SBATCH --job-name=dkcode-fit
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

dkcode fit "$@" &
fit=$!
# SLURM signals only this shell. A trap also ends a wait, so wait again until the fit has exited.
trap 'kill -USR1 $fit' USR1
trap 'kill -TERM $fit' TERM
while wait $fit; status=$?; kill -0 $fit 2>/dev/null; do :; done

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

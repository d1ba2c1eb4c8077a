# Settings for dask, which dkcode reads too. Copy this file to ~/.config/dask/, or name it:
#   DASK_CONFIG=cluster_configs/laptop.yaml dkcode fit kmeans data.zarr -k 256 -o model.npz

dkcode:
  # For the whole process. Leaves the rest of the machine to other programs.
  memory-limit: 4GB
  # Show the bar even when stderr is not a terminal, as in a notebook.
  progress: true

# The most threads that read and encode at once.
num_workers: 4

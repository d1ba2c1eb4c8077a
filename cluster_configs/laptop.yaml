# Worker processes on this machine, listening on loopback only.
#   dkcode fit kmeans data.zarr -k 256 -o model.npz --cluster cluster_configs/laptop.yaml
# Without --cluster, dkcode uses threads: as fast, but with no dashboard.
kind: local
workers: 2
threads: 1            # of each worker
memory: 2GB           # of each worker
dashboard_port: 8787  # or 0 for any free one

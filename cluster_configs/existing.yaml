# A scheduler that someone else started. dkcode joins it, and leaves it running.
kind: existing
address: tcp://127.0.0.1:8786
# Or, in place of the address, the file that `dask scheduler --scheduler-file` writes:
# scheduler_file: ~/scheduler.json
wait: 1m  # for the scheduler, and for a worker whenever there is none

# For a tls:// address:
# tls_ca_file: ~/keys/ca.pem
# tls_cert: ~/keys/client.pem
# tls_key: ~/keys/client-key.pem

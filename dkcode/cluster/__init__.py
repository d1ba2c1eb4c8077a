"""From a config file to a running dask cluster."""

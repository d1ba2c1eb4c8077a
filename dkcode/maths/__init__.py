"""The mathematics of one block of rows, and of small sums. Nothing of dask."""

"""Mercer kernels, and the mathematics of one block in their Hilbert spaces."""

"""Compiled loops and BLAS."""

"""Fits in a kernel's Hilbert space."""

"""Compiled solvers for the codes. Each sees only float64 XTᵀ and TTᵀ, and stops row by row."""

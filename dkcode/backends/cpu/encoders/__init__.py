"""Solvers for the codes. Each sees only float64 XTᵀ and TTᵀ, and stops each row on its own."""

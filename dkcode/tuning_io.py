"""Temporary home of the heuristic numbers of io/; merged into tuning.py."""

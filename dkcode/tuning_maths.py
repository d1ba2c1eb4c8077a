"""Temporary home of the heuristic numbers of maths/; merged into tuning.py."""

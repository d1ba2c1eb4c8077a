"""Passes over blocks of rows: plans, executors, progress and checkpoints. Nothing of coding."""

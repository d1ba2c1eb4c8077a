"""From checked parameters and rows to a fitted model. Start at `pipeline.py`."""

"""Data as users open, clean and write it, which takes passes over the rows."""

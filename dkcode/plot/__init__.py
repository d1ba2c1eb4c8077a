"""Pictures of a fitted model. Each function takes matplotlib axes as `ax`, and returns them.

Those that take data read a few of its blocks, or make one pass. None loads it.
"""

from dkcode.plot.of_data import codes, reconstructions, usage, worst_rows
from dkcode.plot.of_model import atoms, loss, scree, selection

__all__ = ["atoms", "codes", "loss", "reconstructions", "scree", "selection", "usage", "worst_rows"]

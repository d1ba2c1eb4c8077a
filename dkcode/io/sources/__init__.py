"""Arrays of every supported kind, as graph nodes that read ranges of rows."""

from dkcode.io.sources.base import Reads, Source, shaped, unmasked
from dkcode.io.sources.from_dask import DaskSource
from dkcode.io.sources.from_memory import ArraySource, MemmapSource, in_memory

__all__ = [
    "ArraySource",
    "DaskSource",
    "MemmapSource",
    "Reads",
    "Source",
    "in_memory",
    "shaped",
    "unmasked",
]

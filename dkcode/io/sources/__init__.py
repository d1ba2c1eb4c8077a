"""Arrays of every supported kind, as graph nodes that read ranges of rows."""

from typing import Any

from scipy.sparse import issparse

from dkcode.io.sources.base import Reads, Source, shaped, unmasked
from dkcode.io.sources.from_dask import DaskSource
from dkcode.io.sources.from_numpy import ArraySource, MemmapSource
from dkcode.io.sources.from_scipy import SparseSource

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


def in_memory(array: Any) -> Source:
    return SparseSource(array) if issparse(array) else ArraySource(array)

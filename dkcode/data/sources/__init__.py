"""Arrays of every supported kind, as graph nodes that read ranges of rows."""

from typing import Any

from scipy.sparse import issparse

from dkcode.data.sources.base import Reads, Source, shaped, unmasked
from dkcode.data.sources.from_dask import DaskSource
from dkcode.data.sources.from_numpy import ArraySource, MemmapSource
from dkcode.data.sources.from_scipy import SparseSource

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

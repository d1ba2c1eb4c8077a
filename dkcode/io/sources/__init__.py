"""Arrays of every supported kind, as graph nodes that read ranges of rows."""

from dkcode.io.sources.base import Reads, Source, shaped, unmasked
from dkcode.io.sources.derived import Constant, Joined, MappedSource, Tail, aged
from dkcode.io.sources.from_dask import DaskSource
from dkcode.io.sources.from_memory import ArraySource, MemmapSource, in_memory

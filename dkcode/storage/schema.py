"""Nested values as JSON and plain arrays. Only the classes listed here are ever rebuilt."""

from dataclasses import fields, is_dataclass
from math import isfinite
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode.datasets.cleaning import Cleaning
from dkcode.datasets.table import Recipe
from dkcode.fitting import fits, problem, step, stream, training
from dkcode.fitting.pca.in_memory import Iterations
from dkcode.fitting.pca.krylov import Krylov
from dkcode.io import grid
from dkcode.io.formats import Reading
from dkcode.maths import graded, lanczos, moments, shifted, spectrum, statistics
from dkcode.maths.kernels import SpanPoints
from dkcode.runtime import run, sample, tree

#: Files hold these tags and the fields' names. A class may be renamed or moved, and may gain a
#: field that has a default. Any other change needs a new format version, and a migration.
RECORDS: dict[str, Any] = {
    # In models
    "Anchor": statistics.Anchor,
    "Cleaning": Cleaning,
    "Coordinate": grid.Coordinate,
    "GradedMoments": graded.GradedMoments,
    "Grid": grid.Grid,
    "Moments": moments.Moments,
    "Points": statistics.Points,
    "Reading": Reading,
    "Recipe": Recipe,
    "SpanPoints": SpanPoints,
    "Statistics": statistics.Statistics,
    "Stream": stream.Stream,
    "Weighted": sample.Weighted,
    "WorstRows": statistics.WorstRows,
    # Only in checkpoints
    "Choice": fits.Choice,
    "ColumnSums": shifted.ColumnSums,
    "Iterations": Iterations,
    "Krylov": Krylov,
    "Lanczos": lanczos.Lanczos,
    "PartialSum": tree.PartialSum,
    "Score": statistics.Score,
    "Search": training.Search,
    "Several": tree.Several,
    "Spectrum": spectrum.Spectrum,
    "StageEntry": run.Entry,
    "Start": problem.Trained,
    "State": step.State,
}
_TAGS = {kind: tag for tag, kind in RECORDS.items()}


def flatten(value: Any, prefix: str) -> tuple[Any, dict[str, np.ndarray]]:
    """Return what JSON can hold, and the arrays that it names. A shared array is stored once."""
    named: dict[int, tuple[str, np.ndarray]] = {}

    def node(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return {"array": named.setdefault(id(item), (f"{prefix}/{len(named)}", item))[0]}
        if isinstance(item, np.generic):
            return {"scalar": [item.dtype.str, node(item.item())]}
        if isinstance(item, float) and not isfinite(item):
            return {"float": repr(item)}
        if issparse(item):
            return {"csr": node([item.data, item.indices, item.indptr, item.shape])}
        if tag := _TAGS.get(type(item)):
            names = [field.name for field in fields(item)] if is_dataclass(item) else item._fields
            return {"record": [tag, {n: node(getattr(item, n)) for n in names}]}
        if isinstance(item, dict):
            return {"dict": {name: node(part) for name, part in item.items()}}
        if type(item) is tuple:
            return {"tuple": [node(part) for part in item]}
        if isinstance(item, list):
            return [node(part) for part in item]
        if item is None or isinstance(item, int | float | str):
            return item
        raise TypeError(f"A {type(item).__name__} cannot be stored: RECORDS does not list it.")

    return node(value), dict(named.values())


def rebuild(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Undo `flatten`."""
    if isinstance(node, list):
        return [rebuild(part, arrays) for part in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    match tag:
        case "array":
            return arrays[content]
        case "scalar":
            return np.dtype(content[0]).type(rebuild(content[1], arrays))
        case "float":
            return float(content)
        case "csr":
            *parts, shape = rebuild(content, arrays)
            matrix = csr_array(tuple(parts), shape=shape)
            matrix.check_format()  # compiled loops trust the column numbers
            return matrix
        case "record":
            return RECORDS[content[0]](**rebuild({"dict": content[1]}, arrays))
        case "dict":
            return {name: rebuild(part, arrays) for name, part in content.items()}
        case "tuple":
            return tuple(rebuild(content, arrays))
    raise ValueError(f"unknown tag {tag!r}")

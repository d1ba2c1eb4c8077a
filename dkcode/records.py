"""Nested values as JSON and plain arrays. Only classes marked `recorded` are ever rebuilt."""

from dataclasses import fields, is_dataclass
from math import isfinite
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import csr_array, issparse

Kind = TypeVar("Kind", bound=type)
_KINDS: dict[str, Any] = {}


def recorded(kind: Kind) -> Kind:
    """Let a dataclass or named tuple be stored. Its name and fields become part of the formats."""
    _KINDS[kind.__name__] = kind
    return kind


def flatten(value: Any, prefix: str) -> tuple[Any, dict[str, np.ndarray]]:
    """Return what JSON can hold, and the arrays that it names. A shared array is stored once."""
    named: dict[int, tuple[str, np.ndarray]] = {}

    def tree(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return {"array": named.setdefault(id(item), (f"{prefix}/{len(named)}", item))[0]}
        if isinstance(item, np.generic):
            return {"scalar": [item.dtype.str, tree(item.item())]}
        if isinstance(item, float) and not isfinite(item):
            return {"float": repr(item)}
        if issparse(item):
            return {"csr": tree([item.data, item.indices, item.indptr, item.shape])}
        if _KINDS.get(type(item).__name__) is type(item):
            names = [field.name for field in fields(item)] if is_dataclass(item) else item._fields
            return {"record": [type(item).__name__, {n: tree(getattr(item, n)) for n in names}]}
        if isinstance(item, dict):
            return {"dict": {name: tree(part) for name, part in item.items()}}
        if type(item) is tuple:
            return {"tuple": [tree(part) for part in item]}
        if isinstance(item, list):
            return [tree(part) for part in item]
        if item is None or isinstance(item, int | float | str):
            return item
        raise TypeError(f"A {type(item).__name__} cannot be stored.")

    return tree(value), dict(named.values())


def rebuild(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Undo `flatten`."""
    if isinstance(tree, list):
        return [rebuild(part, arrays) for part in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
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
            return _KINDS[content[0]](**rebuild({"dict": content[1]}, arrays))
        case "dict":
            return {name: rebuild(part, arrays) for name, part in content.items()}
        case "tuple":
            return tuple(rebuild(content, arrays))
    raise ValueError(f"unknown tag {tag!r}")

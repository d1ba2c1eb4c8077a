"""A model as one file. docs/model-format.md describes it."""

from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from dkcode import places
from dkcode.storage import schema
from dkcode.storage.archive import Arrays, Format

_FORMAT = Format("dkcode", 2, "model")
_OWNER_ONLY = 0o600
_SECTIONS = ("parameters", "attributes")


class ModelRecord(NamedTuple):
    """Values are arrays, the records of inner estimators, or JSON's scalars and lists."""

    estimator: str
    parameters: dict[str, Any]
    attributes: dict[str, Any]
    #: How rows are made from data, and what `partial_fit` goes on from. These hold records.
    state: dict[str, Any]


def write_model(path: places.Place, record: ModelRecord, is_private: bool) -> None:
    arrays: Arrays = {}
    _FORMAT.write(path, _describe(record, "", arrays), arrays, _OWNER_ONLY if is_private else None)


def read_model(path: places.Place) -> ModelRecord:
    return _FORMAT.read(path, _parse)


def _describe(record: ModelRecord, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the record's part of the header, and put what JSON cannot hold in `arrays`."""
    header: dict[str, Any] = {"estimator": record.estimator}
    for section in _SECTIONS:
        header[section] = {}
        for name, value in getattr(record, section).items():
            member = f"{prefix}{section}/{name}"
            if isinstance(value, ModelRecord):
                header[section][name] = _describe(value, f"{member}/", arrays)
            elif isinstance(value, np.ndarray) or value in (np.inf, -np.inf):
                arrays[member] = value
            else:
                header[section][name] = value.item() if isinstance(value, np.generic) else value
    header["state"], named = schema.flatten(record.state, f"{prefix}state")
    arrays.update(named)
    return header


def _parse(header: dict[str, Any], arrays: Arrays) -> ModelRecord:
    for member, array in arrays.items():
        *place, name = member.split("/")
        if place[-1] in _SECTIONS:
            reduce(getitem, place, header)[name] = array if array.ndim else array.item()
    return _record(header, arrays)


def _record(header: dict[str, Any], arrays: Arrays) -> ModelRecord:
    parameters, attributes = (
        {k: _record(v, arrays) if isinstance(v, dict) else v for k, v in header[section].items()}
        for section in _SECTIONS
    )
    state = schema.rebuild(header["state"], arrays)
    return ModelRecord(header["estimator"], parameters, attributes, state)

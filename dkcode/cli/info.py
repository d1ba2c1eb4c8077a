"""dkcode info"""

from argparse import Namespace
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

import dkcode
from dkcode.cli.job import show
from dkcode.data.stores import open_store
from dkcode.estimators.parts import describe_part, part_text


def run(options: Namespace) -> None:
    if Path(options.path).expanduser().is_file():
        show(describe_model(dkcode.load(options.path)), options.json)
    else:
        show(_describe_store(options.path), options.json)


def describe_model(model: Any) -> dict[str, Any]:
    facts = {
        "model": type(model).__name__,
        "parameters": _changed_parameters(model),
        "atoms": model.components_.shape,
        "type": str(model.components_.dtype),
        "loss": model.loss_,
        "iterations": model.n_iter_,
        "passes": model.n_passes_,
        "converged": model.converged_,
    }
    if hasattr(model, "explained_variance_ratio_"):
        facts["variance_explained"] = float(model.explained_variance_ratio_.sum())
    for name in ("solver", "radius", "gamma"):
        if (value := getattr(model, f"{name}_", None)) is not None:
            facts[name] = value
    if getattr(model, "objective_", model.loss_) != model.loss_:
        facts["objective"] = model.objective_
    return facts


def _changed_parameters(model: Any) -> dict[str, Any]:
    defaults = signature(type(model)).parameters
    settings = {name: _plain(name, value) for name, value in model.get_params(deep=False).items()}
    return {name: value for name, value in settings.items() if value != defaults[name].default}


def _plain(name: str, value: Any) -> Any:
    """A parameter, as JSON can hold it."""
    if isinstance(value, np.ndarray):
        return "array"
    if name == "estimator":
        inner = ", ".join(f"{key}={setting}" for key, setting in _changed_parameters(value).items())
        return f"{type(value).__name__}({inner})"
    if not (value is None or np.isscalar(value)):
        return part_text(name, describe_part(name, value))
    return "inf" if value == np.inf else value


def _describe_store(path: str) -> dict[str, Any]:
    array = open_store(path)
    facts = {
        "zarr_format": array.metadata.zarr_format,
        "shape": array.shape,
        "type": str(array.dtype),
        "bytes_in_memory": int(array.nbytes),
        "chunks": array.chunks,
    }
    return facts | ({"shards": array.shards} if array.shards else {})

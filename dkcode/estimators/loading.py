"""Rebuild an estimator from its file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dkcode import places
from dkcode.estimators.coding_scheme import CodingScheme
from dkcode.estimators.kernel_coding import KernelCoding
from dkcode.estimators.kernel_kmeans import KernelKMeans
from dkcode.estimators.kmeans import KMeans
from dkcode.estimators.nmf import NMF
from dkcode.estimators.parts import restore_part
from dkcode.estimators.pca import PCA
from dkcode.estimators.sparse_coding import DictionaryLearning, SparseCoding
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.operators import OperatorClass
from dkcode.storage.migrations import current_stream
from dkcode.storage.model_file import ModelRecord, read_model

_SCHEMES = NMF, SparseCoding, DictionaryLearning, CodingScheme
_KINDS: tuple[Any, ...] = KMeans, PCA, *_SCHEMES, KernelKMeans, KernelCoding
_ESTIMATORS = {kind._saved_as: kind for kind in _KINDS}


def load(
    path: places.Place,
    *,
    codebook: Codebook | None = None,
    operators: OperatorClass | None = None,
    kernel: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> Any:
    """Read a model that `save` wrote. Nothing in the file is imported or run.

    A model with a `codebook` or a `kernel` function of your own needs it again to encode, and
    one with your own `operators` needs them to be fitted again.
    """
    parts = {"codebook": codebook, "operators": operators, "kernel": kernel}
    model = _rebuild(read_model(path), parts, path)
    roles = {name.split("__")[-1] for name in model.get_params()}
    for role, given in parts.items():
        if given is not None and role not in roles:
            raise ValueError(f"{path} holds a {type(model).__name__}, which takes no {role}.")
    return model


def _rebuild(record: ModelRecord, parts: dict[str, Any], path: places.Place) -> Any:
    if record.estimator not in _ESTIMATORS:
        raise ValueError(
            f"{path} holds a {record.estimator!r} model, which this dkcode does not know. "
            "A newer dkcode may read it."
        )

    def rebuilt(value: Any) -> Any:
        return _rebuild(value, parts, path) if isinstance(value, ModelRecord) else value

    settings = {name: rebuilt(value) for name, value in record.parameters.items()}
    for role in parts.keys() & settings.keys():
        settings[role] = restore_part(role, settings, parts[role])
    model = _ESTIMATORS[record.estimator](**settings)
    for name, value in record.attributes.items():
        is_names = name == "feature_names_in_"
        vars(model)[name] = np.array(value, object) if is_names else rebuilt(value)
    model._recipe, model._stream = record.state["recipe"], current_stream(record.state["stream"])
    return model

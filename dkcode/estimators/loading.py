"""Rebuild an estimator from its file."""

import os
from typing import Any

import numpy as np

from dkcode.core.codebooks.base import Codebook
from dkcode.core.operators import OperatorClass
from dkcode.estimators.coding_scheme import CodingScheme
from dkcode.estimators.kmeans import KMeans
from dkcode.estimators.nmf import NMF
from dkcode.estimators.parts import restore_part
from dkcode.estimators.pca import PCA
from dkcode.estimators.sparse_coding import DictionaryLearning, SparseCoding
from dkcode.storage.model_file import read_model

_ESTIMATORS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (KMeans, PCA, NMF, SparseCoding, DictionaryLearning, CodingScheme)
}


def load(
    path: str | os.PathLike[str],
    *,
    codebook: Codebook | None = None,
    operators: OperatorClass | None = None,
) -> Any:
    """Read a model that `save` wrote. Nothing in the file is imported or run.

    A `CodingScheme` with a codebook of your own needs that `codebook` again to encode, and one
    with your own `operators` needs them to be fitted again.
    """
    record = read_model(path)
    if record.estimator not in _ESTIMATORS:
        raise ValueError(
            f"{path} holds a {record.estimator!r} model, which this dkcode does not know. "
            "A newer dkcode may read it."
        )
    settings = record.parameters
    for role, given in (("codebook", codebook), ("operators", operators)):
        if (part := restore_part(role, settings, given)) is not None:
            settings[role] = part
    model = _ESTIMATORS[record.estimator]().set_params(**settings)
    for name, value in record.attributes.items():
        vars(model)[name] = np.array(value, object) if name == "feature_names_in_" else value
    return model

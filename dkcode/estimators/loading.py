"""Rebuild an estimator from its file."""

import os

import numpy as np

from dkcode.estimators.kmeans import KMeans
from dkcode.estimators.pca import PCA
from dkcode.storage.model_file import read_model

_ESTIMATORS: dict[str, type[KMeans | PCA]] = {"KMeans": KMeans, "PCA": PCA}


def load(path: str | os.PathLike[str]) -> KMeans | PCA:
    """Read a model that `save` wrote. Nothing in the file is imported or run."""
    record = read_model(path)
    if record.estimator not in _ESTIMATORS:
        raise ValueError(
            f"{path} holds a {record.estimator!r} model, which this dkcode does not know. "
            "A newer dkcode may read it."
        )
    model = _ESTIMATORS[record.estimator]().set_params(**record.parameters)
    for name, value in record.attributes.items():
        vars(model)[name] = np.array(value, object) if name == "feature_names_in_" else value
    return model

"""Fit K-dimensional coding schemes to data larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dkcode._version import __version__ as __version__

if TYPE_CHECKING:
    from dkcode.data.writing import write_zarr
    from dkcode.estimators.kmeans import KMeans
    from dkcode.estimators.loading import load
    from dkcode.estimators.pca import PCA

__all__ = ["PCA", "KMeans", "load", "write_zarr"]

# Imported on first use, so that `dkcode --help` does not wait for dask and scikit-learn.
_HOMES = {
    "KMeans": "dkcode.estimators.kmeans",
    "PCA": "dkcode.estimators.pca",
    "load": "dkcode.estimators.loading",
    "write_zarr": "dkcode.data.writing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dkcode' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""Fit K-dimensional coding schemes to data larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dkcode._version import __version__ as __version__

if TYPE_CHECKING:
    from dkcode import bounds, codebooks, operators, plot
    from dkcode.cluster.starting import connect
    from dkcode.datasets.table import open_data
    from dkcode.datasets.writing import write_zarr
    from dkcode.estimators.coding_scheme import CodingScheme
    from dkcode.estimators.kernel_coding import KernelCoding
    from dkcode.estimators.kernel_kmeans import KernelKMeans
    from dkcode.estimators.kmeans import KMeans
    from dkcode.estimators.loading import load
    from dkcode.estimators.nmf import NMF
    from dkcode.estimators.pca import PCA
    from dkcode.estimators.sparse_coding import DictionaryLearning, SparseCoding
    from dkcode.estimators.splitting import split
    from dkcode.theory.certifying import certify
    from dkcode.theory.selection import select_k

__all__ = [
    "NMF",
    "PCA",
    "CodingScheme",
    "DictionaryLearning",
    "KMeans",
    "KernelCoding",
    "KernelKMeans",
    "SparseCoding",
    "bounds",
    "certify",
    "codebooks",
    "connect",
    "load",
    "open_data",
    "operators",
    "plot",
    "select_k",
    "split",
    "write_zarr",
]

# Imported on first use, so that `dkcode --help` does not wait for dask and scikit-learn.
_HOMES = {
    "CodingScheme": "dkcode.estimators.coding_scheme",
    "DictionaryLearning": "dkcode.estimators.sparse_coding",
    "KMeans": "dkcode.estimators.kmeans",
    "KernelCoding": "dkcode.estimators.kernel_coding",
    "KernelKMeans": "dkcode.estimators.kernel_kmeans",
    "NMF": "dkcode.estimators.nmf",
    "PCA": "dkcode.estimators.pca",
    "SparseCoding": "dkcode.estimators.sparse_coding",
    "certify": "dkcode.theory.certifying",
    "connect": "dkcode.cluster.starting",
    "open_data": "dkcode.datasets.table",
    "load": "dkcode.estimators.loading",
    "select_k": "dkcode.theory.selection",
    "split": "dkcode.estimators.splitting",
    "write_zarr": "dkcode.datasets.writing",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dkcode' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"dkcode.{name}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""Fit K-dimensional coding schemes to data larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dkcode._version import __version__ as __version__

if TYPE_CHECKING:
    from dkcode import bounds as bounds
    from dkcode import codebooks as codebooks
    from dkcode import operators as operators
    from dkcode import plot as plot
    from dkcode.cluster.starting import connect as connect
    from dkcode.datasets.table import open_data as open_data
    from dkcode.datasets.writing import write_zarr as write_zarr
    from dkcode.estimators.coding_scheme import CodingScheme as CodingScheme
    from dkcode.estimators.kernel_coding import KernelCoding as KernelCoding
    from dkcode.estimators.kernel_kmeans import KernelKMeans as KernelKMeans
    from dkcode.estimators.kmeans import KMeans as KMeans
    from dkcode.estimators.loading import load as load
    from dkcode.estimators.nmf import NMF as NMF
    from dkcode.estimators.pca import PCA as PCA
    from dkcode.estimators.sparse_coding import DictionaryLearning as DictionaryLearning
    from dkcode.estimators.sparse_coding import SparseCoding as SparseCoding
    from dkcode.estimators.splitting import split as split
    from dkcode.theory.certifying import certify as certify
    from dkcode.theory.selection import select_k as select_k

# Imported on first use, so that `dkcode --help` does not wait for dask and scikit-learn.
_MODULES = ("bounds", "codebooks", "operators", "plot")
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
if not TYPE_CHECKING:  # type checkers cannot read a computed list, and go by the imports above
    __all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _MODULES:
        return import_module(f"dkcode.{name}")
    raise AttributeError(f"module 'dkcode' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES, "__version__"]

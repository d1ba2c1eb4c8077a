"""The parameters of a kernel, which both kernel estimators have."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import Tags

from dkcode import parameters
from dkcode.core.kernels.functions import KERNELS, Kernel, OwnKernel, Polynomial
from dkcode.data.blocks import Block
from dkcode.data.checks import refuse_negative
from dkcode.data.plan import Demand
from dkcode.data.sources import Source
from dkcode.estimators.base import CodingEstimator, Data
from dkcode.estimators.parts import AbsentPart, describe_part
from dkcode.solvers.landmarks import KernelSettings

_LANDMARKS = 512


class KernelEstimator(CodingEstimator):
    _shared_docs = """\
kernel : str or callable, default="rbf"
    "rbf", "linear", "poly", "laplacian", "cosine" or "chi2", as scikit-learn defines them; a
    function from blocks (m, d) and (n, d) to (m, n); or "precomputed", where X is the Gram matrix.
gamma : float, optional
    For "rbf", "poly", "laplacian" and "chi2". By default it follows the data's scale.
degree : int, default=3
coef0 : float, default=1
    "poly" is (gamma·x·y + coef0) ** degree.
n_landmarks : int, optional
    The most rows whose span stands for the Hilbert space: by default 512, or 4 K if that is more.
    To start an exact fit, 256.
random_state : int, RandomState or Generator, optional
verbose : int, default=0
    Print each iteration's loss to stderr.

Attributes
----------
gamma_ : float or None
origin_ : array
    Subtracted from the rows to save precision. Its type is that of the kernel's values.
landmarks_ : array of shape (r, n_features)
    Training rows; for "precomputed", their numbers.
loss_ : float
    The weighted mean of all training rows' squared errors, in the whole Hilbert space.
history_ : array of shape (n_iter_,)
n_iter_, n_passes_ : int
converged_ : bool"""

    kernel: Any
    gamma: float | None
    degree: int
    coef0: float
    n_landmarks: int | None
    landmarks_: np.ndarray

    def _bare_kernel(self) -> Kernel:
        if isinstance(self.kernel, AbsentPart):
            self.kernel.refuse()
        if callable(self.kernel):
            return OwnKernel(function=self.kernel)
        kind: Any = KERNELS[parameters.choice("kernel", self.kernel, KERNELS)]
        if kind is not Polynomial:
            return kind()
        degree = parameters.integer("degree", self.degree, 1)
        return Polynomial(degree=degree, coef0=parameters.non_negative("coef0", self.coef0))

    def _space(self, rows: Source, n_atoms: int) -> KernelSettings:
        self._refuse_sparse(rows)
        if self.gamma is not None and not parameters.non_negative("gamma", self.gamma):
            raise ValueError("gamma must be above 0, or None to follow the data's scale.")
        wanted = parameters.optional_integer("n_landmarks", self.n_landmarks, 1)
        n_landmarks = min(wanted or max(_LANDMARKS, 4 * n_atoms), rows.shape[0])
        space = KernelSettings(self._bare_kernel(), self.gamma, n_landmarks)
        if self.gamma is not None and not space.kernel.has_width:
            warnings.warn(
                "gamma is ignored: only rbf, poly, laplacian and chi2 take it.", stacklevel=5
            )
        if space.is_stored and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"A precomputed Gram matrix must be square, not {rows.shape}.")
        return space

    def _remember(self, kernel: Kernel, landmarks: np.ndarray) -> None:
        self.gamma_ = kernel.gamma if kernel.has_width else None
        self.origin_, self.landmarks_ = kernel.origin, landmarks

    def _kernel(self) -> Kernel:
        return replace(self._bare_kernel(), gamma=self.gamma_ or 1.0, origin=self.origin_)

    def _screen(self) -> Callable[[Block], Block] | None:
        return _refuse_negative if self.kernel == "chi2" else None

    def _checked_init(self, rows: np.ndarray) -> np.ndarray:
        if self.kernel == "chi2" and rows.min() < 0:
            raise ValueError("init has negative entries, which the chi2 kernel cannot take.")
        return rows

    def _open(self, X: Data) -> Source:
        rows = super()._open(X)
        self._refuse_sparse(rows)
        return rows

    def _refuse_sparse(self, rows: Source) -> None:
        if rows.is_sparse:
            raise TypeError(
                f"{type(self).__name__} takes dense rows, not sparse ones. "
                "Reduce them with PCA first."
            )

    def _require_diagonal(self) -> None:
        if self.kernel == "precomputed":
            raise ValueError("Distances need each row's k(x, x), which a precomputed kernel lacks.")

    def _demand(self, rows: Source, row_bytes: int) -> Demand:
        kernel, n_landmarks, width = self._kernel(), len(self.landmarks_), rows.shape[1]
        tiles = KernelSettings(kernel, None, min(n_landmarks, 2048)).scratch_bytes(width)
        model = sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))
        return Demand(n_landmarks * kernel.entry_work(width), row_bytes, tiles + 2 * model)

    def _saved_parameters(self) -> dict[str, Any]:
        settings = super()._saved_parameters()
        return (
            settings
            if isinstance(self.kernel, str)
            else settings | describe_part("kernel", self.kernel)
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.positive_only = self.kernel == "chi2"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _refuse_negative(block: Block) -> Block:
    refuse_negative(block.rows, block.start, "the chi2 kernel", "It is for counts and histograms.")
    return block

"""The parameters of a kernel, which both kernel estimators have."""

import sysconfig
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import Tags

from dkcode import parameters
from dkcode.estimators.base import CodingEstimator
from dkcode.estimators.parts import AbsentPart, code_checksum, describe_part
from dkcode.fitting.fits import Result
from dkcode.fitting.kernel.stream import known_rows, without_rows
from dkcode.io.checks import refuse_negative
from dkcode.io.sources import Source
from dkcode.maths.kernels.functions import KERNELS, Kernel, OwnKernel, Polynomial
from dkcode.runtime import Prepare


@dataclass(eq=False, repr=False, kw_only=True)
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
converged_ : bool
{counts}"""

    kernel: Any = "rbf"
    gamma: float | None = None
    degree: int = 3
    coef0: float = 1
    n_landmarks: int | None = None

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

    def _kernel_fields(self, inner: Any) -> dict[str, Any]:
        """Those that both specs have. `inner` is the spec of a fit to the rows' features."""
        init = getattr(inner, "init", "")
        if self.kernel == "chi2" and not isinstance(init, str) and init.min() < 0:
            raise ValueError("init has negative entries, which the chi2 kernel cannot take.")
        return self._common() | {
            "n_atoms": inner.n_atoms,
            "inner": inner,
            "kernel": self._bare_kernel(),
            "gamma": parameters.optional_positive("gamma", self.gamma),
            "n_landmarks": parameters.optional_integer("n_landmarks", self.n_landmarks, 1),
        }

    def _adopt_model(self, result: Result) -> None:
        kernel = result.model.kernel
        self.gamma_ = kernel.gamma if kernel.has_width else None
        self.origin_, self.landmarks_ = kernel.origin, result.model.landmarks

    def _can_stream(self) -> bool:
        return super()._can_stream() and self.kernel != "precomputed"

    def _stream_without_rows(self) -> Any:
        stream = self._stream
        if not stream or not self._n_besides_landmarks(stream.reservoir.rows):
            return stream
        return without_rows(stream, self._spec(), self._model())

    def _n_rows_needed(self) -> int:
        return 0 if self.kernel == "precomputed" else len(self.landmarks_)

    def _n_rows_held(self) -> int:
        others = self._n_besides_landmarks(known_rows(self._stream).rows) if self._stream else 0
        return self._n_rows_needed() + others + self._n_init_rows()

    def _n_besides_landmarks(self, rows: np.ndarray) -> int:
        landmarks = {row.tobytes() for row in self.landmarks_.astype(rows.dtype, copy=False)}
        return len({row.tobytes() for row in rows} - landmarks)

    def _kernel(self) -> Kernel:
        return replace(self._bare_kernel(), gamma=self.gamma_ or 1.0, origin=self.origin_)

    def _check(self) -> Prepare:
        refuse = partial(refuse_negative, "the chi2 kernel", "It is for counts and histograms.")
        return refuse if self.kernel == "chi2" else None

    def _require_rows_like(self, rows: Source) -> None:
        if rows.is_sparse:
            remedy = "Reduce them with PCA first."
            raise TypeError(f"{type(self).__name__} takes dense rows, not sparse ones. {remedy}")

    def _identity(self) -> dict[str, Any]:
        # Each Python compiles the same source to other instructions.
        name = f"the checksum of the kernel's code under Python {sysconfig.get_python_version()}"
        return super()._identity() | {name: code_checksum(self.kernel)}

    def _saved_parameters(self) -> dict[str, Any]:
        own = {} if isinstance(self.kernel, str) else describe_part("kernel", self.kernel)
        return super()._saved_parameters() | own

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.positive_only = self.kernel == "chi2"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

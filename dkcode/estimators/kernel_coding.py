"""Any scheme, in a kernel's Hilbert space."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from dkcode.estimators.inputs import as_table
from dkcode.estimators.kernel_base import KernelEstimator
from dkcode.estimators.pca import PCA
from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.estimators.trainable import Data
from dkcode.fitting.kernel.coding import KernelCodingSpec
from dkcode.io.sources import shaped
from dkcode.maths.kernels import Features
from dkcode.maths.operators import NonNegativeAtoms
from dkcode.models import applying
from dkcode.models.kernel import KernelCodes, embedded


@dataclass(eq=False, repr=False)
class KernelCoding(KernelEstimator):
    """Fit an estimator to the rows' coordinates in the span of a kernel's landmarks.

    Parameters
    ----------
    estimator : PCA, NMF with atoms="acute", SparseCoding, DictionaryLearning or CodingScheme
        It is cloned. An array as its `init` holds rows of the data's own space.
    half_life : float, optional
        A row's weight halves with every this many rows that come after it.
    {shared}
    estimator_ : estimator
        The fitted clone. Its own `loss_` leaves out what lies outside the span.
    whitening_ : array of shape (r, r)
        A row's coordinates are k(x, landmarks_) @ whitening_.
    components_ : array of shape (K, r)
        Each atom, as a weighted sum of the landmarks in the Hilbert space.
    """

    _saved_as = "KernelCoding"

    estimator: Any
    _: KW_ONLY
    half_life: float | None = None
    random_state: Any = None
    verbose: int = 0

    @property
    def components_(self) -> np.ndarray:  # type: ignore[override]
        return self.estimator_.components_ @ self.whitening_.T

    def transform(self, X: Data) -> applying.Output:
        """Return each row's code, shape (n_rows, K).

        With a precomputed kernel, X holds k(x, y) for each new row x and each training row y.
        """
        rows, model = self._open(X), self._model()
        features = embedded(rows, model.features, model.check)
        return applying.codes(model.inner, features, self._title("transform"))

    def _spec(self) -> KernelCodingSpec:
        if not isinstance(self.estimator, PCA | SchemeEstimator):
            raise TypeError(
                "estimator must be dkcode's PCA, NMF, SparseCoding, DictionaryLearning or "
                f"CodingScheme, not {self.estimator!r}. For k-means, use KernelKMeans."
            )
        inner: Any = clone(self.estimator)._spec()
        is_pca = isinstance(self.estimator, PCA)
        if not is_pca and isinstance(inner.objective.operators, NonNegativeAtoms):
            raise ValueError(
                "Atoms in a kernel's space have no entries that could be non-negative. "
                'Use NMF(atoms="acute").'
            )
        may_shift = is_pca and self.estimator.center
        return KernelCodingSpec(may_shift=may_shift, **self._kernel_fields(inner))

    def _model(self) -> KernelCodes:
        features = Features(self._kernel(), self.landmarks_, self.whitening_)
        return KernelCodes.of(features, self.estimator_._model(), self._check())

    def _adopt_model(self, result: Any) -> None:
        """`estimator_` is as if it had been fitted to the features, from their `init` and seed."""
        super()._adopt_model(result)
        (spec, inner), own = result.inner, clone(self.estimator)
        own.set_params(random_state=spec.random_state, verbose=own.verbose or self.verbose)
        if own._n_init_rows():
            own.init = spec.init
        own._start_anew(None, as_table(shaped((1, len(self.landmarks_)), float)))
        own._adopt(inner)
        own.n_samples_seen_ = inner.n_rows
        self.estimator_: Any = own
        self.whitening_: np.ndarray = result.model.whitening

    def _drop_init(self, n_atoms: int) -> None:
        # The estimator that was given may itself be fitted. Its clone holds only parameters.
        self.estimator, self.estimator_ = clone(self.estimator), self.estimator_._without_rows()
        self.estimator._drop_init(n_atoms)

    def _n_init_rows(self) -> int:
        return self.estimator._n_init_rows()

    @property
    def _n_features_out(self) -> int:
        return len(self.estimator_.components_)

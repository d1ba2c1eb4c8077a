"""The NMF estimator."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.utils import Tags

from dkcode import parameters
from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.fitting.fits import Result
from dkcode.io.checks import refuse_negative
from dkcode.maths.codebooks.named import NonNegative
from dkcode.maths.objectives import Objective, objective_of
from dkcode.maths.operators import AcuteAtoms, NonNegativeAtoms
from dkcode.runtime import Prepare

_OPERATORS = {"nonnegative": NonNegativeAtoms(), "acute": AcuteAtoms()}


@dataclass(eq=False, repr=False, kw_only=True)
class NMF(SchemeEstimator):
    """Write each row as a non-negative mix of K atoms of length one.

    Parameters
    ----------
    n_components : int, optional
        K. By default, the number of atoms in `init`, or else of columns.
    atoms : {"nonnegative", "acute"}, default="nonnegative"
        "nonnegative" atoms have no negative entry, and the data may have none either (Lee and
        Seung). "acute" atoms have no negative inner product with each other, and the data may
        be signed (Maurer and Pontil).
    {shared}
    reconstruction_err_ : float
        The square root of the weighted sum of the squared errors, as in scikit-learn.
    """

    _saved_as = "NMF"

    atoms: str = "nonnegative"

    def _objective(self) -> Objective:
        operators = _OPERATORS[parameters.choice("atoms", self.atoms, _OPERATORS)]
        return objective_of(NonNegative(), operators)

    def _check(self) -> Prepare:
        remedy = 'For signed data, use atoms="acute" (--atoms acute).'
        return partial(refuse_negative, "NMF", remedy) if self.atoms == "nonnegative" else None

    def _given_atoms(self) -> np.ndarray:
        atoms = super()._given_atoms()
        if self.atoms == "nonnegative" and atoms.min() < 0:
            raise ValueError('init has negative entries. For such atoms, use atoms="acute".')
        return atoms

    def _adopt_model(self, result: Result) -> None:
        super()._adopt_model(result)
        self.reconstruction_err_ = float(np.sqrt(result.total_loss))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.atoms == "nonnegative"
        return tags

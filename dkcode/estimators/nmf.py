"""The NMF estimator."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils import Tags

from dkcode import parameters
from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.fitting.specs import Fit
from dkcode.fitting.step import Scheme
from dkcode.io.checks import refuse_negative
from dkcode.maths.codebooks.named import NonNegative
from dkcode.maths.operators import AcuteAtoms, NonNegativeAtoms
from dkcode.runtime.blocks import Block

_OPERATORS = {"nonnegative": NonNegativeAtoms(), "acute": AcuteAtoms()}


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

    def __init__(
        self,
        n_components: int | None = None,
        *,
        atoms: str = "nonnegative",
        solver: str = "auto",
        init: Any = "k-means++",
        max_iter: float | None = None,
        tol: float = 1e-4,
        batch_size: int | None = None,
        max_time: float | None = None,
        half_life: float | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.atoms = atoms
        self.solver = solver
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.max_time = max_time
        self.half_life = half_life
        self.random_state = random_state
        self.verbose = verbose

    def _scheme(self) -> Scheme:
        return Scheme(NonNegative(), _OPERATORS[parameters.choice("atoms", self.atoms, _OPERATORS)])

    def _screen(self) -> Callable[[Block], Block] | None:
        return _refuse_negative if self.atoms == "nonnegative" else None

    def _given_atoms(self) -> np.ndarray:
        atoms = super()._given_atoms()
        if self.atoms == "nonnegative" and atoms.min() < 0:
            raise ValueError('init has negative entries. For such atoms, use atoms="acute".')
        return atoms

    def _conclude(self, fit: Fit) -> None:
        self.reconstruction_err_ = float(np.sqrt(fit.score.loss))
        super()._conclude(fit)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.atoms == "nonnegative"
        return tags


def _refuse_negative(block: Block) -> Block:
    remedy = 'For signed data, use atoms="acute" (--atoms acute).'
    refuse_negative(block.rows, block.start, "NMF", remedy)
    return block

"""The estimators for sparse coding and dictionary learning."""

from typing import Any

import numpy as np

from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.fitting.reading_budget import share_to_read
from dkcode.fitting.step import Scheme
from dkcode.maths.codebooks.named import OMP, Lasso, LpBall
from dkcode.maths.operators import BoundedAtoms, UnitAtoms
from dkcode.matrices import squared_lengths
from dkcode.runtime.blocks import Block, Blocks


class SparseCoding(SchemeEstimator):
    """Fit atoms of length at most one, with each code in the ball ‖y‖ₚ ≤ radius.

    Parameters
    ----------
    n_components : int, optional
        K. By default, the number of atoms in `init`, or else of columns. It may exceed the width.
    p : float, default=1
        From 1, which gives sparse codes, to inf. 1, 2 and inf are far faster than the rest.
    radius : float or "auto", default="auto"
        "auto" is the training rows' root-mean-square length, which takes a pass to measure.
    sparse_output : bool, default=False
        Return codes as a CSR array, or as a dask array of them.
    {shared}
    radius_ : float
    """

    _saved_as = "SparseCoding"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        p: float = 1,
        radius: float | str = "auto",
        sparse_output: bool = False,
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
        self.p = p
        self.radius = radius
        self.sparse_output = sparse_output
        self.solver = solver
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.max_time = max_time
        self.half_life = half_life
        self.random_state = random_state
        self.verbose = verbose

    @property
    def _measures_radius(self) -> bool:
        return isinstance(self.radius, str) and self.radius == "auto"

    def _scheme(self) -> Scheme:
        # Until it is measured, any radius gives the same plan.
        radius: Any = getattr(self, "radius_", 1.0) if self._measures_radius else self.radius
        if isinstance(radius, str):
            raise ValueError(f'radius must be a number or "auto", not {radius!r}.')
        return Scheme(LpBall(self.p, radius), BoundedAtoms())

    def _measure(self, models: list[Any], blocks: Blocks, earlier_weight: float) -> None:
        if not self.radius:
            raise ValueError("radius must be above 0, or every code would be zero.")
        radius: Any = self.radius
        if self._measures_radius:
            blocks.stage = "measure radius"
            which = blocks.spread(share_to_read(blocks, self.max_iter, 0.1))
            energy, weight = blocks.reduce(_energy, which)
            earlier = earlier_weight * getattr(self, "radius_", 0) ** 2
            radius = np.sqrt((earlier + energy) / (earlier_weight + weight or 1))
        for model in models:
            model.radius_ = float(radius)


class DictionaryLearning(SchemeEstimator):
    """Fit atoms of length at most one, with codes kept sparse by a penalty or by a count.

    Parameters
    ----------
    n_components : int, optional
        K. By default, the number of atoms in `init`, or else of columns. It may exceed the width.
    alpha : float, default=1.0
        Each code minimises ½‖x − yT‖² + alpha·‖y‖₁ (Olshausen and Field).
    n_nonzero_coefs : int, optional
        In place of `alpha`: orthogonal matching pursuit picks at most this many atoms a row.
        The atoms then have length one.
    sparse_output : bool, default=False
        Return codes as a CSR array, or as a dask array of them.
    {shared}
    """

    _saved_as = "DictionaryLearning"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float = 1.0,
        n_nonzero_coefs: int | None = None,
        sparse_output: bool = False,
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
        self.alpha = alpha
        self.n_nonzero_coefs = n_nonzero_coefs
        self.sparse_output = sparse_output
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
        if self.n_nonzero_coefs is None:
            return Scheme(Lasso(self.alpha), BoundedAtoms())
        if self.alpha not in (1.0, None):
            raise ValueError("Give alpha, for the lasso, or n_nonzero_coefs, for OMP; not both.")
        return Scheme(OMP(self.n_nonzero_coefs), UnitAtoms())


def _energy(block: Block) -> np.ndarray:
    return np.array([block.weights @ squared_lengths(block.rows), block.weights.sum()])

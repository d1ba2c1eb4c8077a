"""The estimators for sparse coding and dictionary learning."""

from dataclasses import dataclass, replace
from typing import Any

from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.fitting.fits import Result
from dkcode.fitting.schemes import SchemeSpec
from dkcode.maths.codebooks.named import OMP, Lasso, LpBall
from dkcode.maths.objectives import Objective, objective_of
from dkcode.maths.operators import BoundedAtoms, UnitAtoms


@dataclass(eq=False, repr=False, kw_only=True)
class SparseCoding(SchemeEstimator):
    """Fit atoms of length at most one, with each code in the ball ‖y‖ₚ ≤ radius.

    Parameters
    ----------
    n_components : int, optional
        K. By default, the number of atoms in `init`, or else of columns. It may exceed the width.
    p : float, default=1
        From 1, which gives sparse codes, to inf. 1, 2 and inf have direct encoders.
    radius : float or "auto", default="auto"
        "auto" is the training rows' root-mean-square length, which takes a pass to measure.
    sparse_output : bool, default=False
        Return codes as a CSR array, or as a dask array of them.
    {shared}
    radius_ : float
    """

    _saved_as = "SparseCoding"

    p: float = 1
    radius: float | str = "auto"
    sparse_output: bool = False

    @property
    def _measures_radius(self) -> bool:
        return isinstance(self.radius, str) and self.radius == "auto"

    def _objective(self) -> Objective:
        # Until it is measured, any radius gives the same plan.
        radius: Any = getattr(self, "radius_", 1.0) if self._measures_radius else self.radius
        if isinstance(radius, str):
            raise ValueError(f'radius must be a number or "auto", not {radius!r}.')
        return objective_of(LpBall(self.p, radius), BoundedAtoms())

    def _spec(self) -> SchemeSpec:
        spec = replace(super()._spec(), measures_radius=self._measures_radius)
        if not self.radius:
            raise ValueError("radius must be above 0, or every code would be zero.")
        return spec

    def _adopt_model(self, result: Result) -> None:
        super()._adopt_model(result)
        self.radius_ = float(result.model.codebook.radius)


@dataclass(eq=False, repr=False, kw_only=True)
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

    alpha: float = 1.0
    n_nonzero_coefs: int | None = None
    sparse_output: bool = False

    def _objective(self) -> Objective:
        if self.n_nonzero_coefs is None:
            return objective_of(Lasso(self.alpha), BoundedAtoms())
        if self.alpha not in (1.0, None):
            raise ValueError("Give alpha, for the lasso, or n_nonzero_coefs, for OMP; not both.")
        return objective_of(OMP(self.n_nonzero_coefs), UnitAtoms())

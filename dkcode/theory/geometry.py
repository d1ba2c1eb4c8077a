"""Which of the paper's classes a model belongs to, and in which space."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dkcode import bounds, codebooks
from dkcode.estimators.access import model_of, recipe_of
from dkcode.maths.kernels.functions import Cosine, Decaying, Kernel, Linear
from dkcode.matrices import squared_lengths, unit_rows
from dkcode.models.kernel import KernelModel
from dkcode.models.subspace import Subspace

#: The share by which rounding may push a row or an atom out of its set. Bounds allow for it.
SLACK = 1e-6
# A number that a fit measured is one of at most this many positive floats.
_FLOATS = 2.0**63

#: From a number of rows to the gap between their mean error and the expected one.
Gap = Callable[..., float]


@dataclass(frozen=True)
class Geometry:
    #: "kmeans", "pca", "centred pca", "nmf" or "sparse"; None outside the theorems.
    scheme: str | None
    k: int
    #: Why no theorem applies.
    obstacle: str = ""
    #: Whether the code zero is allowed, so that no error exceeds the row's squared length.
    has_zero: bool = True
    #: Centres or a mean, which must lie in the ball: as rows, or with a kernel as lengths.
    centres: np.ndarray | None = None
    p: float = 1
    code_radius: float = 1
    #: Whether `code_radius` was measured on rows, so that the class must allow any up to theirs.
    is_radius_measured: bool = False
    width: int | None = None  # None in a kernel's space
    kernel: Kernel | None = None
    known_radius: float | None = None
    #: How many classes the fit could have picked from. Each gets its share of delta.
    n_choices: float = 1
    assumptions: tuple[str, ...] = ()

    def centre_lengths(self, origin: np.ndarray | float) -> np.ndarray:
        assert self.centres is not None
        return self.centres if self.kernel else np.sqrt(squared_lengths(self.centres - origin))

    def largest_error(self, radius: float) -> float | None:
        """Of this very model, on any row within `radius` of zero."""
        if self.centres is not None:
            return float(radius + self.centre_lengths(0.0).min()) ** 2
        return radius**2 if self.has_zero else None

    def gaps(self, radius: float) -> dict[str, Gap]:
        """Every result that applies to rows within `radius`: its gap, given delta, by name."""
        k = self.k
        if self.scheme == "centred pca":
            return {"the bound for centred PCA": partial(bounds.centred_pca, k=k)}
        assert self.scheme
        relative = 1.0  # the codes' radius, in units of the rows'
        if self.scheme == "sparse":
            relative = 1 if self.is_radius_measured else self.code_radius / (radius or 1)
            relative *= 1 + SLACK
        tau, b = bounds.constants(self.scheme, k, self.p, relative)
        c = max(relative * k ** max(0.5 - 1 / self.p, 0), 1)
        gaps: dict[str, Gap] = {
            "Theorem 1.1": partial(bounds.compact_codebook, k=k, c=c),
            "Lemmas 4 and 5": partial(bounds.general_refined, k=k, tau=tau, b=b),
        }
        if self.width:
            gaps["Remark 1"] = partial(bounds.finite_dimensional, k=k, d=self.width, tau=tau, b=b)
        if self.scheme == "kmeans":
            gaps["Theorem 3.4"] = partial(bounds.kmeans, k=k)
        if self.scheme == "pca":
            gaps["Lemma 6"] = partial(bounds.pca, k=k)
        return {f"Maurer and Pontil's {name}": gap for name, gap in gaps.items()}


def geometry_of(estimator: Any) -> Geometry:
    model, cleaning = model_of(estimator), recipe_of(estimator).cleaning
    if isinstance(model, KernelModel):
        geometry = _in_kernel_space(estimator, model)
    else:
        geometry = replace(_of_plain(estimator, model), width=model.atoms.shape[1])
    if cleaning.scale:
        note = "Errors and lengths are those of the scaled rows, not in the data's own units."
        return replace(geometry, assumptions=(*geometry.assumptions, note))
    return geometry


def _of_plain(estimator: Any, model: Any) -> Geometry:
    atoms = model.atoms.astype(np.float64)
    k, width = atoms.shape
    if model.is_clustering:
        if not model.is_spherical:
            return Geometry("kmeans", k, centres=atoms)
        note = "Rows are scaled to length one, and rows of zeros do not count."
        return Geometry("kmeans", k, centres=atoms, known_radius=1.0, assumptions=(note,))
    if isinstance(model, Subspace):
        n_choices = 1 if isinstance(estimator.n_components, int | np.integer | None) else width
        if not estimator.center:
            return Geometry("pca", k, n_choices=n_choices)
        mean = model.mean[None].astype(np.float64)
        return Geometry("centred pca", k, centres=mean, n_choices=n_choices)
    codebook = model.codebook
    kind = type(codebook)  # a subclass may encode in any way
    if kind is codebooks.OneHot:
        return Geometry("kmeans", k, centres=atoms)
    if kind is codebooks.Linear:
        return Geometry("pca", k)
    if kind is codebooks.NonNegative:
        units = unit_rows(atoms)[0]
        if (units @ units.T).min() < -SLACK:
            return Geometry(None, k, "some of its atoms have a negative inner product")
        return Geometry("nmf", k)
    if kind is codebooks.LpBall:
        if squared_lengths(atoms).max() > (1 + SLACK) ** 2:
            return Geometry(None, k, "some of its atoms are longer than one")
        ball = Geometry("sparse", k, p=codebook.p, code_radius=codebook.radius)
        return replace(ball, is_radius_measured=getattr(estimator, "radius", None) == "auto")
    obstacle = f"the paper does not cover the codebook {kind.__name__}"
    return Geometry(None, k, obstacle, has_zero=kind in (codebooks.Lasso, codebooks.OMP))


def _in_kernel_space(estimator: Any, model: Any) -> Geometry:
    """The centres are `mixes` of the landmarks, and have these `lengths`."""
    kernel, mixes, lengths = model.kernel, None, None
    if model.is_clustering:
        geometry, used = Geometry("kmeans", model.n_atoms), np.isfinite(model.norms)
        lengths = np.sqrt(np.abs(model.norms[used]))
        if type(kernel) is Linear:
            mixes = estimator.components_[used]
    else:
        geometry = _of_plain(estimator.estimator_, model.inner)
        if geometry.centres is not None:
            mixes, lengths = geometry.centres @ model.whitening.T, geometry.centre_lengths(0.0)
        if not isinstance(estimator.estimator_.n_components, int | np.integer):
            geometry = replace(geometry, n_choices=_FLOATS)  # K followed the data
    if type(kernel) is Linear:  # its space is that of the rows, about the model's own origin
        origin = kernel.origin
        points = None if mixes is None else origin + mixes @ (model.landmarks - origin)
        return replace(geometry, centres=points, width=estimator.n_features_in_)
    is_measured = kernel.has_width and estimator.gamma is None
    return replace(
        geometry,
        centres=lengths,
        kernel=kernel,
        known_radius=1.0 if isinstance(kernel, Decaying | Cosine) else None,
        n_choices=geometry.n_choices * (_FLOATS if is_measured else 1),
        assumptions=("The error is measured in the kernel's Hilbert space.",),
    )

"""Recognise a box or a simplex from its projection, as an active-set method solves those."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from dkcode.backends.cpu.encoders.active_set import bounded_codes, l1_codes
from dkcode.backends.cpu.sums import l1_lengths
from dkcode.maths.encoders import Encoder

_DISTANCES = 2.0 ** np.array([-10, 1, 10, 20, 30])
_ROUNDING = 1e-12  # of a projection, as a share of the point's distance


class Polytope(NamedTuple):
    """Codes with each coefficient from `lower` to `upper`, and a sum of at most `total`."""

    lower: float
    upper: float
    total: float
    #: Whether the sum must be `total` exactly.
    is_flat: bool

    def encoder(self, gram: np.ndarray) -> Encoder:
        """Its codes are exact, except that those whose sum is `total` may exceed `upper`."""
        return partial(self._on_simplex if self.is_flat else self._within, gram=gram)

    def _within(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        codes = bounded_codes(correlations, gram, min(self.lower, 0), max(self.upper, 0))
        if np.isfinite(self.total - self.lower):
            outside = codes.sum(axis=1) > self.total
            codes[outside] = self._on_simplex(correlations[outside], gram)
        return codes

    def _on_simplex(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        """The simplex is a face of an ℓ1 ball, on which a constant added to XTᵀ or TTᵀ is idle.

        Added to TTᵀ, it keeps a zero atom usable. Added to XTᵀ, it pushes the code onto that face.
        """
        radius, squares = self.total - len(gram) * self.lower, np.sort(gram.diagonal())
        typical = squares[len(gram) // 2] or squares[-1] or 1.0
        targets = correlations - self.lower * gram.sum(axis=0) if self.lower else correlations
        # The push must exceed any atom's product with the best residual, but more costs digits.
        # The best code beats the typical atom's corner, which bounds the length of yT.
        sizes = l1_lengths(targets)
        reaches = np.sqrt(radius) * np.sqrt(4 * sizes + radius * typical)
        push = sizes + np.sqrt(squares[-1]) * reaches + 2 * radius * typical
        codes = l1_codes(targets + push[:, None], gram + typical, radius=radius)
        # The push leaves rounding in the sum, which a projection would spread over unused atoms.
        return self.lower + codes * (radius / l1_lengths(codes))[:, None]


def recognise(project: Callable[[np.ndarray], np.ndarray], n_atoms: int) -> Polytope | None:
    """Return the polytope that `project` seems to project on. Its codes must still be checked."""
    with np.errstate(all="ignore"):
        found = project(_probes(n_atoms)[1].copy())
    return _explain(found.tobytes(), n_atoms)


@lru_cache(8)  # a fit asks again at every step
def _explain(projections: bytes, n_atoms: int) -> Polytope | None:
    directions, points = _probes(n_atoms)
    found = np.frombuffer(projections).reshape(-1, len(_DISTANCES), n_atoms)
    if not np.isfinite(found).all():
        return None
    reaches = np.einsum("ijk,ik->ij", found[: len(directions)], directions).tolist()
    below, upper, negated_least, total = (_limit(reach, n_atoms) for reach in reaches)
    is_flat = abs(total + negated_least) < _ROUNDING * n_atoms * abs(total)
    radius = total + n_atoms * below
    if radius <= 0 or (is_flat and radius == np.inf):
        return None
    polytope = Polytope(0.0 - below, upper, total, is_flat)
    own = polytope.encoder(np.eye(n_atoms))(points).reshape(found.shape)
    margins = _ROUNDING * n_atoms * (_DISTANCES[:, None] + np.abs(found))
    return polytope if (np.abs(own - found) <= margins).all() else None


@cache
def _probes(n_atoms: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the four bounds' directions; and points along those and others, ever further."""
    first, ones = np.eye(1, n_atoms)[0], np.ones(n_atoms)
    directions = np.array([-first, first, -ones, ones])
    others = np.random.default_rng(0).normal(size=(2, n_atoms))
    points = np.vstack([directions, others])[:, None] * _DISTANCES[:, None]
    return directions, points.reshape(-1, n_atoms)


def _limit(reaches: list[float], n_atoms: int) -> float:
    """Return the reach at which ever further points stop. The nearest has the least rounding."""
    for near, far, distance in zip(reaches, reaches[1:], _DISTANCES[1:], strict=False):
        if abs(far - near) <= _ROUNDING * n_atoms * distance:
            return near
    return np.inf

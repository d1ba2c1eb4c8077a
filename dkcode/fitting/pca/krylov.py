"""One pass of block Krylov, which finds components without the d × d scatter matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dkcode import tuning
from dkcode.maths.eigen import graded_eigenpairs, leading_eigenpairs, orthonormal, without
from dkcode.maths.graded import GradedMoments, factor_of
from dkcode.maths.moments import Moments
from dkcode.maths.panels import Runs, inner, times
from dkcode.maths.spectrum import NOISE, Count, Spectrum, mean_loss, trace_beyond

# A mix of unit columns whose squared length is under this is too near the rounding of that square.
_SPANNED = 1e-12


@dataclass(frozen=True)
class Krylov:
    """If the moments have a factor, the first columns of the basis span its rows."""

    basis: Runs  # orthonormal columns
    images: Runs  # scatter · basis
    probe: np.ndarray  # what the next pass adds to the basis
    spectrum: Spectrum | None = None

    @classmethod
    def random(cls, width: int, n_probes: int, rng: np.random.Generator) -> Self:
        columns = rng.standard_normal((width, n_probes))
        is_tall = width >= 4 * n_probes  # and so they are nearly at right angles already
        return cls((), (), _spanning(columns, 0) if is_tall else np.linalg.qr(columns).Q)


@dataclass(frozen=True)
class KrylovStep:
    #: Makes a pass with a probe.
    read: Callable[[np.ndarray], Moments]
    center: bool
    most: int
    count: Count
    tol: float

    def __call__(self, state: Krylov) -> Krylov:
        about_mean = self.read(state.probe)
        moments = about_mean if self.center else about_mean.about_zero()
        if len(factor_of(moments)) and not _knows_factor(state, moments):
            return self._begin_from_factor(state, moments)
        state = self._extend(state, moments)
        if isinstance(moments, GradedMoments) and state.spectrum and state.spectrum.is_steep:
            return replace(state, spectrum=state.spectrum.as_graded(about_mean))
        return state

    def _begin_from_factor(self, state: Krylov, moments: Moments) -> Krylov:
        """With the factor's rows in the basis, no later product need include them."""
        found = self._extend(replace(state, basis=(), images=()), moments.whole()).spectrum
        assert found is not None
        large = orthonormal(factor_of(moments).T)
        # Where the images span too little, the earlier probe makes up the number.
        others = np.hstack([large, moments.scatter, state.probe])
        size = large.shape[1] + max(state.probe.shape[1], len(found.values))
        probe = np.hstack([large, np.linalg.qr(others[:, :size]).Q[:, large.shape[1] :]])
        return Krylov((), (), probe, replace(found, moments=moments, converged=False))

    def _extend(self, state: Krylov, moments: Moments) -> Krylov:
        basis, images = (*state.basis, state.probe), (*state.images, moments.scatter)
        projected = inner(basis, images)
        large = basis[0][:, : len(factor_of(moments))]
        n_large = large.shape[1]
        if isinstance(moments, GradedMoments):
            factor = np.pad(moments.factor @ large, [(0, 0), (0, len(projected) - n_large)])
            sizes = np.full(len(projected), np.sqrt(np.abs(projected).max()))
            values, rotation, _ = graded_eigenpairs(factor, projected, sizes, len(projected))
            count = min(self.count(values, moments), self.most)
            loss = float((values[count:].sum() + trace_beyond(moments, projected)) / moments.weight)
            noise = NOISE * np.trace(projected)
        else:
            values, rotation = leading_eigenpairs(projected, len(projected))
            count = min(self.count(values, moments), self.most)
            loss, noise = mean_loss(moments, values[:count]), NOISE * values[0]
        size = count + tuning.EXTRA_PROBES
        leading = rotation[:, :size]
        residuals = times(basis, -projected @ leading, onto=times(images, leading))
        scaled = residuals / (unit := max(residuals.max(), -residuals.min()) or 1)
        lengths = unit * np.sqrt(np.einsum("ij,ij->j", scaled, scaled))  # no square overflows
        # An eigenvalue lies within a residual's length of each estimate.
        accurate = lengths[:count] <= self.tol * values[:count] + noise
        vectors = _vectors(basis, large, rotation[:, :count])
        if len(projected) - n_large + size > tuning.BASIS_PROBES * size:
            best = _with_axes(n_large, rotation[:, : tuning.BASIS_PROBES // 2 * size])
            basis, images = (times(basis, best),), (times(images, best),)
        useful = lengths > noise
        units = times([residuals], np.eye(len(lengths))[:, useful] / lengths[useful])
        probe = _new_directions(units, basis)
        converged = (len(accurate) == count and bool(accurate.all())) or not probe.size
        losses = (*(state.spectrum.losses if state.spectrum else ()), loss)
        spectrum = Spectrum(moments, values[:count], vectors, losses, converged)
        return Krylov(basis, images, probe, spectrum)


def _knows_factor(state: Krylov, moments: Moments) -> bool:
    """Whether the last pass split the scatter matrix as this one does, rounding aside."""
    if state.spectrum is None:
        return False
    earlier = state.spectrum.moments
    is_alike = abs(earlier.trace - moments.trace) <= moments.trace / 2
    return is_alike and len(factor_of(earlier)) == len(factor_of(moments))


def _vectors(basis: Runs, large: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """basis · rotation, where rounding in the rest of the basis adds nothing along `large`."""
    if not (n_large := large.shape[1]):
        return times(basis, rotation)
    rest = times((basis[0][:, n_large:], *basis[1:]), rotation[n_large:])
    return large @ rotation[:n_large] + without(rest, large)


def _with_axes(n_axes: int, columns: np.ndarray) -> np.ndarray:
    """Return the first axes, and orthonormal columns that span the rest of those given."""
    if not n_axes:
        return columns
    rest = np.pad(np.linalg.qr(columns[n_axes:]).Q, [(n_axes, 0), (0, 0)])
    return np.hstack([np.eye(len(columns), n_axes), rest])


def _new_directions(candidates: np.ndarray, basis: Runs) -> np.ndarray:
    """Orthonormalise unit columns against a basis, dropping those that it nearly spans."""
    # The second time removes the first's rounding, and any column that was little else.
    for least in (_SPANNED, 0.1):
        candidates = _spanning(times(basis, -inner(basis, [candidates]), onto=candidates), least)
    return candidates


def _spanning(columns: np.ndarray, least: float) -> np.ndarray:
    """Return left singular vectors with squared values over `least`. Small ones are rough."""
    squares, turn = np.linalg.eigh(inner([columns], [columns]))
    return times([columns], turn[:, squares > least] / np.sqrt(squares[squares > least]))

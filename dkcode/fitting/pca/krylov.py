"""One pass of block Krylov, which finds components without the d × d scatter matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dkcode import tuning
from dkcode.maths.eigen import graded_eigenpairs, leading_eigenpairs, orthonormal, without
from dkcode.maths.graded import GradedMoments, factor_of
from dkcode.maths.moments import Moments
from dkcode.maths.spectrum import NOISE, Count, Spectrum, mean_loss, trace_beyond

#: A matrix as runs of its columns. Joining them would copy the largest arrays of a fit.
Panels = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Krylov:
    """If the moments have a factor, the first columns of the basis span its rows."""

    basis: Panels  # orthonormal columns
    images: Panels  # scatter · basis
    probe: np.ndarray  # what the next pass adds to the basis
    spectrum: Spectrum | None = None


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
        projected = np.block([[left.T @ right for right in images] for left in basis])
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
        residuals = _times(images, leading) - _times(basis, projected @ leading)
        lengths = np.linalg.norm(residuals, axis=0)
        # An eigenvalue lies within a residual's length of each estimate.
        accurate = lengths[:count] <= self.tol * values[:count] + noise
        vectors = _vectors(basis, large, rotation[:, :count])
        if len(projected) - n_large + size > tuning.BASIS_PROBES * size:
            best = _with_axes(n_large, rotation[:, : tuning.BASIS_PROBES // 2 * size])
            basis, images = (_times(basis, best),), (_times(images, best),)
        useful = lengths > noise
        probe = _new_directions(residuals[:, useful] / lengths[useful], basis)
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


def _vectors(basis: Panels, large: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """basis · rotation, where rounding in the rest of the basis adds nothing along `large`."""
    if not (n_large := large.shape[1]):
        return _times(basis, rotation)
    rest = _times((basis[0][:, n_large:], *basis[1:]), rotation[n_large:])
    return large @ rotation[:n_large] + without(rest, large)


def _with_axes(n_axes: int, columns: np.ndarray) -> np.ndarray:
    """Return the first axes, and orthonormal columns that span the rest of those given."""
    if not n_axes:
        return columns
    rest = np.pad(np.linalg.qr(columns[n_axes:]).Q, [(n_axes, 0), (0, 0)])
    return np.hstack([np.eye(len(columns), n_axes), rest])


def _times(panels: Panels, matrix: np.ndarray) -> np.ndarray:
    parts = np.split(matrix, np.cumsum([panel.shape[1] for panel in panels[:-1]], dtype=int))
    total = panels[0] @ parts[0]
    for panel, part in zip(panels[1:], parts[1:], strict=True):
        total += panel @ part
    return total


def _new_directions(candidates: np.ndarray, basis: Panels) -> np.ndarray:
    """Orthonormalise unit columns against a basis, dropping those that it nearly spans."""
    for _ in range(2):  # the second time removes the first's rounding
        for panel in basis:
            candidates = candidates - panel @ (panel.T @ candidates)
        directions, strengths, _ = np.linalg.svd(candidates, full_matrices=False)
        candidates = directions[:, strengths > 1e-8]
    return candidates

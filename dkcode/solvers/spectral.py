"""PCA: the leading eigenvectors of the scatter matrix, exactly or by block Krylov."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg

from dkcode.core.moments import Moments
from dkcode.data.blocks import Block, Blocks
from dkcode.data.plan import BudgetError, Demand
from dkcode.data.progress import Progress
from dkcode.data.sources import Source
from dkcode.solvers.loop import iterate

# Up to this width the d × d matrix is always cheap.
_NARROW = 2048
_EXTRA_PROBES = 10
# A product with a sparse factor costs this many times more an entry.
_SPARSE_EFFORT = 8
# The basis restarts from its best vectors when it is this many probes wide.
_BASIS_PROBES = 6
# Residuals under this share of the largest eigenvalue are rounding.
_NOISE = 1e-13


@dataclass(frozen=True)
class Spectrum:
    """Eigenpairs of the scatter matrix, largest first."""

    moments: Moments
    values: np.ndarray  # (K,)
    vectors: np.ndarray  # (d, K)
    losses: tuple[float, ...]  # the mean loss after each pass
    converged: bool

    def first(self, count: int) -> Self:
        dropped = float(self.values[count:].sum() / self.moments.weight)
        losses = tuple(loss + dropped for loss in self.losses)
        return replace(
            self, values=self.values[:count], vectors=self.vectors[:, :count], losses=losses
        )


class Decomposition(NamedTuple):
    spectrum: Spectrum
    solver: str
    n_passes: int


@dataclass(frozen=True)
class _Krylov:
    basis: np.ndarray  # orthonormal columns
    images: np.ndarray  # scatter · basis
    probe: np.ndarray  # what the next pass adds to the basis
    spectrum: Spectrum | None = None


@dataclass(frozen=True)
class SpectralSolver:
    """The checked parameters of a fit; `PCA` describes them."""

    n_components: int | float | None
    center: bool
    solver: str
    max_iter: int
    tol: float

    def fit(
        self,
        rows: Source,
        weights: Source | None,
        rng: np.random.Generator,
        progress: Progress,
        report: Callable[[int, float], None],
    ) -> Decomposition:
        """`report` is given each iteration's number and mean loss."""
        *preferred, last = self._options(rows)
        for solver, most in [*preferred, last]:
            try:
                blocks = Blocks.open(rows, weights, _demand(solver, most, rows), progress)
                break
            except BudgetError:
                if (solver, most) == last:
                    raise
        if solver == "full":
            spectrum = self._diagonalise(blocks, most)
            report(1, spectrum.losses[0])
        else:
            spectrum = self._krylov(blocks, most, rng, report)
        return Decomposition(spectrum, solver, blocks.passes)

    @property
    def _is_fraction(self) -> bool:
        return isinstance(self.n_components, float)

    def _options(self, rows: Source) -> list[tuple[str, int]]:
        """List solvers, each with the most components that it would hold, in order of merit."""
        n_rows, width = rows.shape
        most = self.n_components if isinstance(self.n_components, int) else min(n_rows, width)
        sizes = [most]
        if self._is_fraction:  # the count is not known yet, so take the most room that there is
            sizes += [size for size in (2048, 1024, 512, 256, 128, 64, 32) if size < most]
        full, krylov = [("full", most)], [("krylov", size) for size in sizes]
        if self.solver != "auto":
            return full if self.solver == "full" else krylov
        probes = (min(most, 256) if self._is_fraction else most) + _EXTRA_PROBES
        if probes * _BASIS_PROBES >= 2 * width:
            return full
        # Multiply-adds: a dozen passes, each with a read that is worth 300 an entry.
        entries, effort = rows.row_entries, _SPARSE_EFFORT if rows.is_sparse else 1
        krylov_work = 12 * (n_rows * entries * (2 * effort * probes + 300) + 50 * width * probes**2)
        full_work = n_rows * (effort * entries) ** 2 / 2 + 5 * width**3
        return full + krylov if width <= _NARROW or full_work <= krylov_work else krylov

    def _moments(self, blocks: Blocks, probe: np.ndarray | None) -> Moments:
        moments = blocks.reduce(partial(_summarise, probe))
        return moments if self.center else moments.about_zero()

    def _count(self, values: np.ndarray, moments: Moments) -> int:
        """The number of components asked for; one more than `values` if they fall short."""
        if self.n_components is None:
            return moments.most_components
        if isinstance(self.n_components, int):
            return self.n_components
        wanted = self.n_components * moments.trace
        return int(np.searchsorted(np.cumsum(values), wanted, "right")) + 1 if wanted else 1

    def _diagonalise(self, blocks: Blocks, most: int) -> Spectrum:
        moments = self._moments(blocks, None)
        if self.n_components is None:
            most = moments.most_components
        values, vectors = _leading_eigenpairs(moments.scatter, most)
        count = self._count(values, moments)
        values, vectors = values[:count], vectors[:, :count]
        vectors = _settle_empty_directions(values, vectors, moments.scatter.diagonal())
        return Spectrum(moments, values, vectors, (_mean_loss(moments, values),), converged=True)

    def _krylov(
        self,
        blocks: Blocks,
        most: int,
        rng: np.random.Generator,
        report: Callable[[int, float], None],
    ) -> Spectrum:
        def stop(state: _Krylov) -> bool:
            found = state.spectrum
            return found is not None and (found.converged or len(found.losses) >= self.max_iter)

        def observe(state: _Krylov) -> None:
            assert state.spectrum is not None
            report(len(state.spectrum.losses), state.spectrum.losses[-1])

        first = min(most, 32) if self._is_fraction else most
        probe = np.linalg.qr(rng.standard_normal((blocks.width, first + _EXTRA_PROBES))).Q
        start = _Krylov(probe[:, :0], probe[:, :0], probe)
        found = iterate(partial(self._krylov_step, blocks, most), start, stop, [observe]).spectrum
        assert found is not None
        is_capped = len(found.values) == most < min(blocks.n_rows, blocks.width)
        if is_capped and self._count(found.values, found.moments) > most:
            raise BudgetError(
                f"The {most} components that fit in memory explain only "
                f"{found.values.sum() / found.moments.trace:.1%} of the variance. "
                "Raise the memory limit, or ask for less."
            )
        return found

    def _krylov_step(self, blocks: Blocks, most: int, state: _Krylov) -> _Krylov:
        moments = self._moments(blocks, state.probe)
        basis = np.hstack([state.basis, state.probe])
        images = np.hstack([state.images, moments.scatter])
        values, rotation = _leading_eigenpairs(basis.T @ images, basis.shape[1])
        count = min(self._count(values, moments), most)
        size = count + _EXTRA_PROBES
        vectors = basis @ rotation[:, :size]
        residuals = images @ rotation[:, :size] - vectors * values[:size]
        lengths, noise = np.linalg.norm(residuals, axis=0), _NOISE * values[0]
        # An eigenvalue lies within a residual's length of each estimate.
        accurate = lengths[:count] <= self.tol * values[:count] + noise
        if basis.shape[1] + size > _BASIS_PROBES * size:
            best = rotation[:, : _BASIS_PROBES // 2 * size]
            basis, images = basis @ best, images @ best
        useful = lengths > noise
        probe = _new_directions(residuals[:, useful] / lengths[useful], basis)
        converged = (len(accurate) == count and bool(accurate.all())) or not probe.size
        losses = state.spectrum.losses if state.spectrum else ()
        losses += (_mean_loss(moments, values[:count]),)
        spectrum = Spectrum(moments, values[:count], vectors[:, :count], losses, converged)
        return _Krylov(basis, images, probe, spectrum)


def _demand(solver: str, most: int, rows: Source) -> Demand:
    width, entries = rows.shape[1], rows.row_entries
    columns = width if solver == "full" else min(most + _EXTRA_PROBES, width)
    summary = 8 * width * columns
    return Demand(
        row_work=(entries + 1) * (columns + 32),
        row_bytes=8 * (entries + (solver != "full") * columns),  # centred rows, in float64
        task_bytes=2 * summary * rows.is_sparse,
        summary_bytes=summary,
        client_bytes=summary * (3 if solver == "full" else 4 * _BASIS_PROBES + 4),
        rereads=solver != "full",
    )


def _summarise(probe: np.ndarray | None, block: Block) -> Moments:
    return Moments.of(block.rows, block.weights, probe)


def _leading_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    size = len(matrix)
    if 4 * count < size:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - count, size - 1))
    if 4 * count >= size or len(values) < count:  # LAPACK's subsets can miss tied eigenvalues
        values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[::-1][:count], 0), vectors[:, ::-1][:, :count]


def _settle_empty_directions(
    values: np.ndarray, vectors: np.ndarray, column_scatter: np.ndarray
) -> np.ndarray:
    """Where the rows do not vary, rounding picks the eigenvectors. Pick repeatable ones instead."""
    empty = values <= _NOISE / 100 * np.square(np.sqrt(column_scatter) @ np.abs(vectors))
    if not empty.any():
        return vectors
    fixed = np.random.default_rng(0).standard_normal((len(vectors), np.count_nonzero(empty)))
    settled = vectors.copy()
    settled[:, empty] = np.linalg.qr(np.hstack([vectors[:, ~empty], fixed])).Q[:, -fixed.shape[1] :]
    return settled


def _mean_loss(moments: Moments, values: np.ndarray) -> float:
    return float(max(moments.trace - values.sum(), 0) / moments.weight)


def _new_directions(candidates: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Orthonormalise unit columns against a basis, dropping those that it nearly spans."""
    for _ in range(2):  # the second time removes the first's rounding
        candidates = candidates - basis @ (basis.T @ candidates)
        directions, strengths, _ = np.linalg.svd(candidates, full_matrices=False)
        candidates = directions[:, strengths > 1e-8]
    return candidates

"""PCA: the leading eigenvectors of the scatter matrix, exactly or by block Krylov."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg

from dkcode.core.moments import Moments
from dkcode.data.blocks import Block, Blocks, Several
from dkcode.data.journal import Journal
from dkcode.data.plan import BudgetError, Demand
from dkcode.data.progress import Progress
from dkcode.data.sources import Source
from dkcode.records import recorded
from dkcode.solvers.loop import Report, iterate
from dkcode.solvers.rationing import share_to_read

# Up to this width the d × d matrix is always cheap.
NARROW = 2048
MOST_PASSES = 100
# From this width, the products take most of the time.
_WIDE = 256
_MOST_ROUNDING = 1e-5
_EXTRA_PROBES = 10
# A product with a sparse factor costs this many times more an entry.
_SPARSE_EFFORT = 8
# The basis restarts from its best vectors when it is this many probes wide.
_BASIS_PROBES = 6
# Residuals under this share of the largest eigenvalue are rounding.
_NOISE = 1e-13

#: A matrix as runs of its columns. Joining them would copy the largest arrays of a fit.
Panels = tuple[np.ndarray, ...]


@recorded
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
    #: About the mean, if the solver formed the whole scatter matrix.
    moments: Moments | None
    is_estimate: bool
    #: Whether the moments come from float32 products, and so serve only these components.
    is_rough: bool


@recorded
@dataclass(frozen=True)
class Krylov:
    basis: Panels  # orthonormal columns
    images: Panels  # scatter · basis
    probe: np.ndarray  # what the next pass adds to the basis
    spectrum: Spectrum | None = None


@dataclass(frozen=True)
class SpectralSolver:
    """The checked parameters of a fit; `PCA` describes them."""

    n_components: int | float | None
    center: bool
    solver: str
    max_iter: float
    tol: float
    is_timed: bool

    def fit(
        self,
        rows: Source,
        weights: Source | None,
        rng: np.random.Generator,
        progress: Progress,
        report: Report,
        journal: Journal,
    ) -> Decomposition:
        *preferred, last = self._options(rows)
        for solver, most in [*preferred, last]:
            try:
                blocks = Blocks.open(
                    rows, weights, self.demand(solver, most, rows), progress, None, journal
                )
                break
            except BudgetError:
                if (solver, most) == last:
                    raise
        # Krylov needs several passes over the same rows.
        share = share_to_read(blocks, self.max_iter, 0.4 if solver == "full" else 0.05)
        which, moments = blocks.spread(max(share, min(most / blocks.n_weighted, 1))), None
        blocks.stage, rough = "moments", None
        if solver == "full":
            rough = self._in_float32(blocks, which)
            spectrum, moments = rough or self._exactly(blocks, which)
            report(1, spectrum.losses[0])
        else:
            spectrum = journal.clock.best_effort(
                partial(self._krylov, blocks, which, most, rng, report)
            )
        is_estimate = len(which) < len(blocks)
        return Decomposition(spectrum, solver, blocks.passes, moments, is_estimate, bool(rough))

    def demand(self, solver: str, most: int, rows: Source) -> Demand:
        width, entries = rows.shape[1], rows.row_entries
        columns = width if solver == "full" else min(most + _EXTRA_PROBES, width)
        summary = 8 * width * columns
        return Demand(
            row_work=(entries + 1) * (columns + 32),
            row_bytes=8 * (entries + (solver != "full") * columns),  # centred rows, in float64
            task_bytes=2 * summary * rows.is_sparse,
            summary_bytes=summary,
            client_bytes=summary * (4 if solver == "full" else 4 * _BASIS_PROBES + 4),
            rereads=solver != "full" and self.max_iter >= 1 and not self.is_timed,
            is_partial=self.max_iter < 1 or (self.is_timed and not rows.resident),
            solver=solver,
        )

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
        if self.solver in ("full", "krylov"):
            return full if self.solver == "full" else krylov
        probes = (min(most, 256) if self._is_fraction else most) + _EXTRA_PROBES
        if probes * _BASIS_PROBES >= 2 * width:
            return full
        # Multiply-adds: a dozen passes, each with a read that is worth 300 an entry.
        entries, effort = rows.row_entries, _SPARSE_EFFORT if rows.is_sparse else 1
        krylov_work = 12 * (n_rows * entries * (2 * effort * probes + 300) + 50 * width * probes**2)
        full_work = n_rows * (effort * entries) ** 2 / 2 + 5 * width**3
        return full + krylov if width <= NARROW or full_work <= krylov_work else krylov

    def _count(self, values: np.ndarray, moments: Moments) -> int:
        """The number of components asked for; one more than `values` if they fall short."""
        if self.n_components is None:
            return moments.most_components
        if isinstance(self.n_components, int):
            return self.n_components
        wanted = self.n_components * moments.trace
        return int(np.searchsorted(np.cumsum(values), wanted, "right")) + 1 if wanted else 1

    def diagonalise(self, moments: Moments) -> Spectrum:
        moments = moments if self.center else moments.about_zero()
        most = self.n_components if isinstance(self.n_components, int) else moments.most_components
        values, vectors = _leading_eigenpairs(moments.scatter, most)
        count = self._count(values, moments)
        values, vectors = values[:count], vectors[:, :count]
        vectors = _settle_empty_directions(values, vectors, moments.scatter.diagonal())
        return Spectrum(moments, values, vectors, (_mean_loss(moments, values),), converged=True)

    def _exactly(self, blocks: Blocks, which: Sequence[int]) -> tuple[Spectrum, Moments]:
        moments = moments_of(blocks, which)
        return self.diagonalise(moments), moments

    def _in_float32(self, blocks: Blocks, which: Sequence[int]) -> tuple[Spectrum, Moments] | None:
        """Return None unless the result is within `tol`. In memory, a wasted pass costs little."""
        rows, count = blocks.source, self.n_components
        is_cheap = not (rows.lazy or rows.is_sparse) and rows.dtype == np.float32
        is_likely = isinstance(count, int) and blocks.width >= max(4 * count, _WIDE)
        if not (self.solver == "auto" and is_cheap and is_likely and len(which) == len(blocks) > 1):
            return None
        # Two random vectors that, together, weigh every column alike.
        angles = np.random.default_rng(0).uniform(0, 2 * np.pi, blocks.width)
        probe = np.column_stack([np.cos(angles), np.sin(angles)])
        with np.errstate(all="ignore"):
            moments, probed = blocks.reduce(partial(_summarise_in_float32, probe)).summaries
            errors = moments.scatter @ probe - probed.scatter
        if not np.isfinite(errors).all():
            return None
        spectrum = self.diagonalise(moments)
        # A random probe's part along an eigenvector shows the length of that vector's residual.
        residuals = np.sqrt(np.square(spectrum.vectors.T @ errors).sum(axis=1))
        found = np.append(spectrum.values, spectrum.losses[0] * moments.weight)
        is_close = np.append(residuals, residuals.sum()) < min(self.tol, _MOST_ROUNDING) * found
        return (spectrum, moments) if is_close.all() else None

    def _krylov(
        self,
        blocks: Blocks,
        which: Sequence[int],
        most: int,
        rng: np.random.Generator,
        report: Report,
    ) -> Spectrum:
        n_passes = self.max_iter if self.max_iter >= 1 else MOST_PASSES

        def stop(state: Krylov) -> bool:
            found = state.spectrum
            return found is not None and (found.converged or len(found.losses) >= n_passes)

        def observe(state: Krylov) -> None:
            assert state.spectrum is not None
            blocks.journal.clock.so_far = lambda: state.spectrum
            report(len(state.spectrum.losses), state.spectrum.losses[-1])

        first = min(most, 32) if self._is_fraction else most
        probe = np.linalg.qr(rng.standard_normal((blocks.width, first + _EXTRA_PROBES))).Q
        start, record = blocks.journal.resume("krylov", Krylov((), (), probe))
        step = partial(self._krylov_step, blocks, which, most)
        found = iterate(step, start, stop, [record, observe]).spectrum
        assert found is not None
        is_capped = len(found.values) == most < min(blocks.n_rows, blocks.width)
        if is_capped and self._count(found.values, found.moments) > most:
            raise BudgetError(
                f"The {most} components that fit in memory explain only "
                f"{found.values.sum() / found.moments.trace:.1%} of the variance. "
                "Raise the memory limit, or ask for less."
            )
        return found

    def _krylov_step(
        self, blocks: Blocks, which: Sequence[int], most: int, state: Krylov
    ) -> Krylov:
        moments = moments_of(blocks, which, state.probe)
        moments = moments if self.center else moments.about_zero()
        basis, images = (*state.basis, state.probe), (*state.images, moments.scatter)
        projected = np.block([[left.T @ right for right in images] for left in basis])
        values, rotation = _leading_eigenpairs(projected, len(projected))
        count = min(self._count(values, moments), most)
        size = count + _EXTRA_PROBES
        vectors = _times(basis, rotation[:, :size])
        residuals = _times(images, rotation[:, :size]) - vectors * values[:size]
        lengths, noise = np.linalg.norm(residuals, axis=0), _NOISE * values[0]
        # An eigenvalue lies within a residual's length of each estimate.
        accurate = lengths[:count] <= self.tol * values[:count] + noise
        if len(projected) + size > _BASIS_PROBES * size:
            best = rotation[:, : _BASIS_PROBES // 2 * size]
            basis, images = (_times(basis, best),), (_times(images, best),)
        useful = lengths > noise
        probe = _new_directions(residuals[:, useful] / lengths[useful], basis)
        converged = (len(accurate) == count and bool(accurate.all())) or not probe.size
        losses = state.spectrum.losses if state.spectrum else ()
        losses += (_mean_loss(moments, values[:count]),)
        spectrum = Spectrum(moments, values[:count], vectors[:, :count], losses, converged)
        return Krylov(basis, images, probe, spectrum)


def moments_of(blocks: Blocks, which: Sequence[int], probe: np.ndarray | None = None) -> Moments:
    """The listed blocks stand for all."""
    moments = blocks.reduce(partial(_summarise, probe), which)
    if not moments.weight:
        raise ValueError("There is nothing to fit: the rows that were read have no weight.")
    return (
        moments
        if len(which) == len(blocks)
        else moments.scaled(blocks.total_weight / moments.weight)
    )


def _summarise(probe: np.ndarray | None, block: Block) -> Moments:
    return Moments.of(block.rows, block.weights, probe)


def _summarise_in_float32(probe: np.ndarray, block: Block) -> Several:
    return Several(Moments.in_float32(block.rows, block.weights, probe))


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

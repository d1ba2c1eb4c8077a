"""PCA: the leading eigenvectors of the scatter matrix, exactly or by block Krylov."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dkcode.fitting.estimate import mean_of_all
from dkcode.fitting.loop import Report, iterate
from dkcode.fitting.pca.krylov import BASIS_PROBES, EXTRA_PROBES, Krylov, KrylovStep
from dkcode.fitting.reading_budget import share_to_read
from dkcode.io.sources import Source
from dkcode.maths.graded import ROOM, moments_of_rows
from dkcode.maths.moments import Moments
from dkcode.maths.spectrum import Spectrum, diagonalise
from dkcode.matrices import recentred
from dkcode.models.subspace import Subspace
from dkcode.runtime.blocks import Block, Blocks, Several
from dkcode.runtime.journal import Journal
from dkcode.runtime.plan import BudgetError, Demand
from dkcode.runtime.progress import Progress

# Up to this width the d × d matrix is always cheap.
NARROW = 2048
MOST_PASSES = 100
# From this width, the products take most of the time.
_WIDE = 256
_MOST_ROUNDING = 1e-5
# A product with a sparse factor costs this many times more an entry.
_SPARSE_EFFORT = 8


class Decomposition(NamedTuple):
    spectrum: Spectrum
    solver: str
    n_passes: int
    #: About the mean, if the solver formed the whole scatter matrix.
    moments: Moments | None
    #: Whether the moments come from float32 products, and so serve only these components.
    is_rough: bool
    #: If only some blocks were read: all rows' mean loss with 1, 2, ... K of the components.
    estimates: np.ndarray | None
    #: With the estimates of a centred fit: the loss of using the mean of all rows for each.
    variance: float | None

    def first(self, count: int) -> Spectrum:
        spectrum = self.spectrum.first(count)
        if self.estimates is None:
            return spectrum
        return replace(spectrum, losses=(*spectrum.losses[:-1], float(self.estimates[count - 1])))

    @property
    def moments_to_go_on(self) -> Moments | None:
        """What the unread blocks add to the loss stays in the trace, and so in later losses."""
        if not self.moments or self.estimates is None:
            return self.moments
        unseen = max(self.estimates[-1] - self.spectrum.losses[-1], 0) * self.moments.weight
        return replace(self.moments, trace=self.moments.trace + unseen)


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
        estimates = variance = None
        if len(which) < len(blocks):
            losses, shift = _estimates(spectrum, blocks, which)
            estimates, variance = losses[1:], losses[0] - shift @ shift if self.center else None
        return Decomposition(
            spectrum, solver, blocks.passes, moments, bool(rough), estimates, variance
        )

    def demand(self, solver: str, most: int, rows: Source) -> Demand:
        width, entries = rows.shape[1], rows.row_entries
        columns = width if solver == "full" else min(most + EXTRA_PROBES, width)
        summary = 8 * width * columns
        return Demand(
            row_work=(entries + 1) * (columns + 32),
            row_bytes=8 * (entries + (solver != "full") * columns),  # centred rows, in float64
            task_bytes=2 * summary * rows.is_sparse,
            summary_bytes=summary,
            client_bytes=summary * (4 if solver == "full" else 4 * BASIS_PROBES + 4),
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
        probes = (min(most, 256) if self._is_fraction else most) + EXTRA_PROBES
        if probes * BASIS_PROBES >= 2 * width:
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
        wanted = self.n_components * moments.total
        return int(np.searchsorted(np.cumsum(values), wanted, "right")) + 1 if wanted else 1

    def diagonalise(self, moments: Moments) -> Spectrum:
        most = self.n_components if isinstance(self.n_components, int) else moments.most_components
        return diagonalise(moments, self.center, most, self._count)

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
        # The probe cannot see what adding a large mean to the matrix rounds away.
        is_safe = self.center or not spectrum.is_steep
        return (spectrum, moments) if is_close.all() and is_safe else None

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
        probe = np.linalg.qr(rng.standard_normal((blocks.width, first + EXTRA_PROBES))).Q
        start, record = blocks.journal.resume("krylov", Krylov((), (), probe))
        # Every component may be a large column.
        read = partial(moments_of, blocks, which, room=max(ROOM, probe.shape[1]))
        step = KrylovStep(read, self.center, most, self._count, self.tol)
        found = iterate(step, start, stop, [record, observe]).spectrum
        assert found is not None
        is_capped = len(found.values) == most < min(blocks.n_rows, blocks.width)
        if is_capped and self._count(found.values, found.moments) > most:
            raise BudgetError(
                f"The {most} components that fit in memory explain only "
                f"{found.values.sum() / found.moments.total:.1%} of the variance. "
                "Raise the memory limit, or ask for less."
            )
        return found


def moments_of(
    blocks: Blocks, which: Sequence[int], probe: np.ndarray | None = None, room: int = ROOM
) -> Moments:
    """The listed blocks stand for all."""
    moments = blocks.reduce(partial(_summarise, probe, room), which)
    if not moments.weight:
        raise ValueError("There is nothing to fit: the rows that were read have no weight.")
    return (
        moments
        if len(which) == len(blocks)
        else moments.scaled(blocks.total_weight / moments.weight)
    )


def _summarise(probe: np.ndarray | None, room: int, block: Block) -> Moments:
    return moments_of_rows(block.rows, block.weights, probe, room)


def _summarise_in_float32(probe: np.ndarray, block: Block) -> Several:
    return Several(Moments.in_float32(block.rows, block.weights, probe))


def _estimates(
    spectrum: Spectrum, blocks: Blocks, which: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return all rows' mean loss with 0, 1, ... K components, and their mean less the fit's."""
    mean, components = spectrum.moments.mean, np.ascontiguousarray(spectrum.vectors.T)
    subspace = Subspace(mean, components, spectrum.values, 0.0, False, spectrum.mean_remainder)
    known = np.hstack([0 * mean, spectrum.values / spectrum.moments.weight, spectrum.losses[-1]])
    means = mean_of_all(blocks, which, known, partial(_sums, subspace))
    shift, parts = np.split(means, [len(mean)])
    return np.cumsum(parts[::-1])[::-1], shift


def _sums(subspace: Subspace, block: Block) -> np.ndarray:
    """Of the rows less the mean, of each component's squared codes, and last of the errors."""
    weights, (codes, errors) = block.weights, subspace.project(block.rows)
    shifted, taken = recentred(block.rows, subspace.mean)
    shift = weights @ shifted - weights.sum() * (subspace.mean - taken)
    return np.hstack([shift, weights @ np.square(codes), weights @ errors])

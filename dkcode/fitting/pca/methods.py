"""The leading eigenvectors of the scatter matrix: from the whole of it, or by block Krylov."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dkcode import tuning
from dkcode.fitting.partial_reads import mean_of_all
from dkcode.fitting.pca.krylov import Krylov, KrylovStep
from dkcode.io.sources import Source
from dkcode.maths.graded import moments_of_rows
from dkcode.maths.moments import Moments
from dkcode.maths.spectrum import Spectrum, diagonalise
from dkcode.matrices import Block, recentred
from dkcode.models.subspace import Subspace
from dkcode.runtime import Blocks, BudgetError, Run, Several


class Goal(NamedTuple):
    """A count of components, a fraction of the variance, or None for all; and to what tolerance."""

    wanted: int | float | None
    center: bool
    tol: float

    @property
    def is_fraction(self) -> bool:
        return isinstance(self.wanted, float)

    def n_components(self, values: np.ndarray, moments: Moments) -> int:
        return self.among(values, moments.most_components, moments.total)

    def among(self, values: np.ndarray, most: int, total: float) -> int:
        """The number of components asked for; one more than `values` if they fall short."""
        if not isinstance(self.wanted, float):
            return self.wanted or most
        wanted = self.wanted * total
        return int(np.searchsorted(np.cumsum(values), wanted, "right")) + 1 if wanted else 1

    def diagonalise(self, moments: Moments) -> Spectrum:
        most = self.wanted if isinstance(self.wanted, int) else moments.most_components
        return diagonalise(moments, self.center, most, self.n_components)


def by_scatter(
    goal: Goal, blocks: Blocks, which: Sequence[int], may_round: bool, run: Run
) -> tuple[Spectrum, Moments, bool]:
    """Also return the moments, and whether they come from float32 products."""
    run, is_all = run.stage("moments"), len(which) == len(blocks) > 1
    if rough := may_round and is_all and _in_float32(goal, blocks, run.part("float32")):
        spectrum, moments = rough
    else:
        spectrum = goal.diagonalise(moments := moments_of(blocks, which, run))
    run.report(1, spectrum.losses[0])
    return spectrum, moments, bool(rough)


def by_krylov(
    goal: Goal, blocks: Blocks, which: Sequence[int], most: int, most_passes: float, run: Run
) -> Spectrum:
    """There is room for `most` components."""
    run, width = run.stage("krylov"), blocks.source.shape[1]

    def stop(state: Krylov) -> bool:
        found = state.spectrum
        return found is not None and (found.converged or len(found.losses) >= most_passes)

    def observe(state: Krylov) -> None:
        if state.spectrum:
            run.clock.offer(lambda: state)
            run.report(len(state.spectrum.losses), state.spectrum.losses[-1])

    first = min(most, tuning.FIRST_COMPONENTS) if goal.is_fraction else most
    start = Krylov.random(width, first + tuning.EXTRA_PROBES, run.rng)
    read = partial(moments_of, blocks, which, run, n_large=start.probe.shape[1])
    step = KrylovStep(read, goal.center, most, goal.n_components, goal.tol)
    work = partial(run.iterate, step, start, stop, [observe])
    found: Any = run.clock.best_effort(work).spectrum
    is_capped = len(found.values) == most < min(blocks.n_rows, width)
    if is_capped and goal.n_components(found.values, found.moments) > most:
        raise BudgetError(
            f"The {most} components that fit in memory explain only "
            f"{found.values.sum() / found.moments.total:.1%} of the variance. "
            "Raise the memory limit, or ask for less."
        )
    return found


def moments_of(
    blocks: Blocks, which: Sequence[int], run: Run, probe: Any = None, n_large: int = 0
) -> Moments:
    """The listed blocks stand for all. At least `n_large` columns may dwarf the others."""
    room = max(tuning.LARGE_COLUMNS, n_large)
    moments = blocks.reduce(partial(_summarise, probe, room), run, which)
    if not moments.weight:
        raise ValueError("There is nothing to fit: the rows that were read have no weight.")
    is_all = len(which) == len(blocks)
    return moments if is_all else moments.scaled(blocks.total_weight / moments.weight)


def most_large_columns(rows: Source) -> int | None:
    """That other methods could treat apart. None stands for half of them."""
    return tuning.LARGE_COLUMNS if rows.is_sparse else None


def estimated_losses(
    spectrum: Spectrum, blocks: Blocks, which: Sequence[int], run: Run
) -> tuple[np.ndarray, float]:
    """Return all rows' mean loss with 1, 2, ... K components, and with their own mean alone."""
    mean, components = spectrum.moments.mean, np.ascontiguousarray(spectrum.vectors.T)
    subspace = Subspace(components, mean, spectrum.values, 0.0, False, spectrum.mean_remainder)
    known = np.hstack([0 * mean, spectrum.values / spectrum.moments.weight, spectrum.losses[-1]])
    means = mean_of_all(blocks, which, known, partial(_sums, subspace), run)
    shift, parts = np.split(means, [len(mean)])
    losses = np.cumsum(parts[::-1])[::-1]
    return losses[1:], losses[0] - shift @ shift


def _in_float32(goal: Goal, blocks: Blocks, run: Run) -> tuple[Spectrum, Moments] | None:
    """Return None unless the result is within `tol`. In memory, a wasted pass costs little."""
    rows, count, width = blocks.source, goal.wanted, blocks.source.shape[1]
    tol = min(goal.tol, tuning.FLOAT32_ROUNDING)
    if rows.lazy or rows.is_sparse or rows.dtype != np.float32 or not isinstance(count, int):
        return None
    if width < max(tuning.FLOAT32_COLUMNS_A_COMPONENT * count, tuning.FLOAT32_WIDTH):
        return None
    # Two random vectors that, together, weigh every column alike.
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, width)
    probe = np.column_stack([np.cos(angles), np.sin(angles)])
    with np.errstate(all="ignore"):
        moments, probed = blocks.reduce(partial(_summarise_in_float32, probe), run).summaries
        moments = replace(moments, scatter=np.asarray(moments.scatter, float))  # of one block
        errors = moments.scatter @ probe - probed.scatter
    if not np.isfinite(errors).all():
        return None
    spectrum = goal.diagonalise(moments)
    # A random probe's part along an eigenvector shows the length of that vector's residual.
    residuals = np.sqrt(np.square(spectrum.vectors.T @ errors).sum(axis=1))
    found = np.append(spectrum.values, spectrum.losses[0] * moments.weight)
    is_close = np.append(residuals, residuals.sum()) < tol * found
    # The probe cannot see what adding a large mean to the matrix rounds away.
    is_safe = goal.center or not spectrum.is_steep
    return (spectrum, moments) if is_close.all() and is_safe else None


def _summarise(probe: np.ndarray | None, room: int, block: Block) -> Moments:
    return moments_of_rows(block.rows, block.weights, probe, room)


def _summarise_in_float32(probe: np.ndarray, block: Block) -> Several:
    return Several(Moments.in_float32(block.rows, block.weights, probe))


def _sums(subspace: Subspace, block: Block) -> np.ndarray:
    """Of the rows less the mean, of each component's squared codes, and last of the errors."""
    weights, (codes, errors) = block.weights, subspace.project(block.rows)
    shifted, taken = recentred(block.rows, subspace.mean)
    shift = weights @ shifted - weights.sum() * (subspace.mean - taken)
    return np.hstack([shift, weights @ np.square(codes), weights @ errors])

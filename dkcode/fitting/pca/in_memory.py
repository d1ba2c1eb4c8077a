"""PCA of an array in memory by block Lanczos, where a pass costs no more than its products.

Many passes with a few vectors then take less work than Krylov's few passes with many.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dkcode import tuning
from dkcode.fitting.pca.methods import Goal, most_large_columns
from dkcode.io.sources import Source
from dkcode.io.sources.from_memory import ArraySource, SparseSource
from dkcode.maths.components import as_amounts, for_components, make_orthonormal, sound_spectrum
from dkcode.maths.lanczos import Lanczos
from dkcode.maths.moments import Moments
from dkcode.maths.shifted import ColumnSums, mixes
from dkcode.maths.spectrum import Spectrum, mean_loss
from dkcode.maths.whole_rows import N_VECTORS, WholeRows
from dkcode.runtime import Blocks, Run


@dataclass(frozen=True)
class Iterations:
    #: None once Lanczos has failed.
    lanczos: Lanczos | None
    losses: tuple[float, ...] = ()


def is_usable_in_place(rows: Source) -> bool:
    array = rows.array
    if isinstance(rows, SparseSource):
        return array.dtype in (np.float32, np.float64, np.int32, np.int64)
    is_plain = isinstance(rows, ArraySource) and type(array) is np.ndarray
    return (
        is_plain and array.dtype == rows.dtype and array.flags.c_contiguous and array.flags.aligned
    )


def lanczos_size(rows: Source) -> int:
    """The length of its vectors. Dense rows may be the fewer, and then take the columns' place."""
    return rows.shape[1] if rows.is_sparse else min(rows.shape)


def by_lanczos_in_memory(
    goal: Goal, count: int, blocks: Blocks, most_iterations: float, run: Run
) -> Spectrum | None:
    """Return None if tied eigenvalues or large columns call for another method."""
    run, size = run.stage("lanczos"), lanczos_size(blocks.source)
    blocks = replace(blocks, executor=blocks.executor.here().limited(blocks.plan.max_tasks))
    rows, sums = _measured(goal.center, blocks, run)
    moments = sums.moments(rows.origin, rows.weights, goal.center)
    is_of_gram = size < blocks.source.shape[1]

    def times(vectors: np.ndarray) -> np.ndarray:
        run.clock.check()
        run.progress.begin(f"pass {run.journal.rows_read // blocks.n_rows + 1}", 1)
        run.journal.rows_read += blocks.n_rows
        return rows.times_gram(vectors) if is_of_gram else rows.times_scatter(vectors)

    def stop(state: Iterations) -> bool:
        if state.lanczos is None or len(state.losses) >= most_iterations:
            return True
        return bool(state.losses) and state.lanczos.has_converged(count, goal.tol)

    def observe(state: Iterations) -> None:
        if state.losses:
            run.clock.offer(lambda: state)
            run.report(len(state.losses), state.losses[-1])

    start = Iterations(Lanczos.random(size, tuning.kept_vectors(count), N_VECTORS, run.rng))
    step = partial(_iteration, times, moments, count, goal.tol)
    state = run.clock.best_effort(partial(run.part("steps").iterate, step, start, stop, [observe]))
    if (found := state.lanczos) is None:
        return None
    converged = found.has_converged(count, goal.tol)
    if converged and found.may_miss_copies(count, goal.tol):
        return None
    values, components = found.values[:count], found.vectors(count)
    if is_of_gram:
        run.journal.rows_read += blocks.n_rows
        values, components = _from_gram(rows, found, count)
    spectrum = sound_spectrum(moments, values, components, sums, most_large_columns(blocks.source))
    if spectrum is None:
        return None
    return replace(spectrum, losses=state.losses[:-1] + spectrum.losses, converged=converged)


def _measured(center: bool, blocks: Blocks, run: Run) -> tuple[WholeRows, ColumnSums]:
    """One pass checks the values, and gives their sums about the origin of later products."""
    source, weights = blocks.source, blocks.all_weights(run.stage("weights"))
    moves, weight = center and not source.is_sparse, weights.sum()
    origin = source.array[weights.argmax()].astype(float) if moves else np.zeros(source.shape[1])
    sums = blocks.reduce(partial(ColumnSums.of, origin), run.part("sums"))
    if moves:
        mean = origin + sums.sums / weight
        origin, sums = mean, sums.moved(mean - origin, weight)
    shift = sums.sums / weight if center else origin
    return WholeRows(source.array, weights, center, origin, shift), sums


def _iteration(
    times: Callable[[np.ndarray], np.ndarray],
    moments: Moments,
    count: int,
    tol: float,
    state: Iterations,
) -> Iterations:
    """Multiply as many vectors as one of Krylov's passes does, so that `max_iter` means as much."""
    lanczos = state.lanczos
    for _ in range(0, count + tuning.EXTRA_PROBES, N_VECTORS):
        if (lanczos := lanczos and lanczos.step(times)) is None:
            return Iterations(None)
        if lanczos.has_converged(count, tol):
            break
    assert lanczos
    return Iterations(lanczos, (*state.losses, mean_loss(moments, lanczos.values[:count])))


def _from_gram(rows: WholeRows, found: Lanczos, count: int) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = for_components(found.values[:count], found.vectors(count))
    amounts = as_amounts(vectors, rows.weights, rows.center)
    components = mixes(amounts, [rows.rows], rows.origin, slice(0, len(rows.origin)))
    # Each of these has more variance than its eigenvalue says, by the residual's square over that.
    errors = found.errors(count)
    gains = errors * (errors / np.where(values > 0, values, np.inf))
    values = make_orthonormal(values, components) + gains
    order = np.argsort(-values, kind="stable")
    return values[order], components if (np.diff(order) == 1).all() else components[order]

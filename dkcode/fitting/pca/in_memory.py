"""PCA of an array in memory by block Lanczos, where a pass costs no more than its products.

Many passes with a few vectors then take less work than Krylov's few passes with many.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from dkcode import tuning
from dkcode.fitting.pca.methods import Goal, most_large_columns
from dkcode.fitting.solvers import PCAMethods
from dkcode.io.sources import Source
from dkcode.io.sources.from_memory import ArraySource, SparseSource
from dkcode.maths.components import as_amounts, for_components, make_orthonormal, sound_spectrum
from dkcode.maths.lanczos import Lanczos
from dkcode.maths.moments import Moments
from dkcode.maths.panels import times
from dkcode.maths.shifted import ColumnSums, mixes
from dkcode.maths.spectrum import Spectrum, mean_loss
from dkcode.maths.whole_rows import N_VECTORS, WholeRows, is_wide
from dkcode.runtime import Blocks, Run

#: How vectors are multiplied: by the rows in either type, or by a matrix that is formed once.
type Products = Literal["float64", "float32", "float32 gram"]


@dataclass(frozen=True)
class Iterations:
    #: None once Lanczos has failed.
    lanczos: Lanczos | None
    losses: tuple[float, ...] = ()
    products: Products = "float64"


def is_usable_in_place(rows: Source) -> bool:
    array = rows.array
    if isinstance(rows, SparseSource):
        return array.dtype in (np.float32, np.float64, np.int32, np.int64)
    is_plain = isinstance(rows, ArraySource) and type(array) is np.ndarray
    return (
        is_plain and array.dtype == rows.dtype and array.flags.c_contiguous and array.flags.aligned
    )


def lanczos_size(rows: Source) -> int:
    """The length of its vectors."""
    return rows.shape[0 if is_wide(rows.shape, rows.is_sparse) else 1]


def by_lanczos_in_memory(
    goal: Goal, count: int, blocks: Blocks, methods: PCAMethods, run: Run
) -> tuple[Spectrum | None, bool]:
    """Also say whether some products were in float32.

    There is no spectrum if tied eigenvalues or large columns call for another method.
    """
    run, source = run.stage("lanczos"), blocks.source
    blocks = replace(blocks, executor=blocks.executor.here().limited(blocks.plan.max_tasks))
    rows, sums = _measured(goal.center, blocks, run)
    moments = sums.moments(rows.origin, rows.weights, goal.center)

    def stop(state: Iterations) -> bool:
        if state.lanczos is None or len(state.losses) >= methods.most_passes:
            return True
        return state.lanczos.has_converged(count, goal.tol)

    def observe(state: Iterations) -> None:
        if state.losses:
            run.clock.offer(lambda: state)
            run.report(len(state.losses), state.losses[-1])

    may_round = methods.float32 and not source.is_sparse
    step = _Iteration(rows, moments, count, goal.tol, may_round, run)
    first = Lanczos.random(lanczos_size(source), tuning.kept_vectors(count), N_VECTORS, run.rng)
    work = partial(run.part("steps").iterate, step, Iterations(first), stop, [observe])
    state = run.clock.best_effort(work)
    converged = (found := state.lanczos) is not None and found.has_converged(count, goal.tol)
    if found is None or (converged and found.may_miss_copies(count, goal.tol)):
        return None, False
    if rows.is_wide:
        run.journal.rows_read += blocks.n_rows
        values, components = _from_gram(rows, found, count)
    else:
        values, components = found.values[:count], found.vectors(count)
    if spectrum := sound_spectrum(moments, values, components, sums, most_large_columns(source)):
        spectrum = replace(
            spectrum, losses=state.losses[:-1] + spectrum.losses, converged=converged
        )
    return spectrum, state.products != "float64"


@dataclass(frozen=True)
class _Iteration:
    """Multiplies as many vectors as one of Krylov's passes does, so `max_iter` means as much."""

    rows: WholeRows
    moments: Moments
    count: int
    tol: float
    may_round: bool
    run: Run

    def __call__(self, state: Iterations) -> Iterations:
        lanczos, products = state.lanczos, state.products
        assert lanczos
        if self.may_round and len(state.losses) == tuning.FLOAT64_ITERATIONS:
            products = self._fastest_products(lanczos)
        for _ in range(0, self.count + tuning.EXTRA_PROBES, N_VECTORS):
            if (lanczos := lanczos.step(partial(self._times, products))) is None:
                return Iterations(None)
            if lanczos.has_converged(self.count, self.tol):
                break
        loss = mean_loss(self.moments, lanczos.values[: self.count])
        return Iterations(lanczos, (*state.losses, loss), products)

    def _fastest_products(self, lanczos: Lanczos) -> Products:
        """Try them on the last block. The least value can only grow, and so can its limit."""
        rows, values = self.rows.rows, lanczos.values[: self.count]
        later = (self.moments.total - values.sum()) / (min(rows.shape) - self.count)
        is_flat = (
            values[0] / tuning.STEEPEST_FOR_FLOAT32 < values[-1] < tuning.FLAT_SPECTRUM * later
        )
        products: Products = "float32"
        if is_flat and self.rows.is_wide and tuning.is_float32_gram_cheap(len(rows), self.count):
            products = "float32 gram"
            self._begin_pass()
        elif rows.dtype != np.float32:
            return "float64"
        block, exact = lanczos.last_product()
        limit = min(self.tol, tuning.FLOAT32_ROUNDING) / tuning.FLOAT32_MARGIN
        with np.errstate(all="ignore"):
            errors = np.linalg.norm((self._times(products, block) - exact) / values[-1], axis=1)
        return products if errors.max() < limit else "float64"

    def _times(self, products: Products, vectors: np.ndarray) -> np.ndarray:
        if products == "float32 gram":
            self.run.clock.check()
            return times([self._gram], vectors.T).T
        self._begin_pass()
        return (self.rows.in_float32() if products == "float32" else self.rows).times(vectors)

    @cached_property
    def _gram(self) -> np.ndarray:
        return self.rows.gram_in_float32()

    def _begin_pass(self) -> None:
        run, n_rows = self.run, len(self.rows.weights)
        run.clock.check()
        run.progress.begin(f"pass {run.journal.rows_read // n_rows + 1}", 1)
        run.journal.rows_read += n_rows


def _measured(center: bool, blocks: Blocks, run: Run) -> tuple[WholeRows, ColumnSums]:
    """One pass checks the values, and gives their sums about the origin of later products."""
    source, weights = blocks.source, blocks.all_weights(run.stage("weights"))
    moves, weight = center and not source.is_sparse, weights.sum()
    origin = source.array[weights.argmax()].astype(float) if moves else np.zeros(source.shape[1])
    sums = blocks.reduce(partial(ColumnSums.of, origin), run.part("sums"))
    if moves:
        mean = (origin + sums.sums / weight).astype(source.dtype).astype(float)
        origin, sums = mean, sums.moved(mean - origin, weight)
    shift = sums.sums / weight if center else origin
    return WholeRows(source.array, weights, center, origin, shift), sums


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

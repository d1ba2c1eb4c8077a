"""The spec of PCA: which method serves which rows, and what the result is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting.doubts import if_subspace_worse_than_mean
from dkcode.fitting.fits import Result, Route, Spec
from dkcode.fitting.partial_reads import share_to_read
from dkcode.fitting.pca.methods import Goal, by_krylov, by_scatter, estimated_losses, moments_of
from dkcode.fitting.solvers import PCAMethods
from dkcode.io.sources import Source
from dkcode.maths.spectrum import Spectrum
from dkcode.models.subspace import Subspace
from dkcode.runtime import Blocks, Demand, Run

#: As `solver_` gives them, by whether the method is Krylov.
_NAMES = {False: "full", True: "krylov"}


@dataclass(frozen=True, kw_only=True)
class PCAResult(Result):
    #: Of the scatter matrix, and their sum over all directions.
    eigenvalues: np.ndarray
    trace: float
    #: Whether the stream's moments come from float32 products, and so serve only these components.
    in_float32: bool = False


@dataclass(frozen=True, kw_only=True)
class PCASpec(Spec):
    goal: Goal
    methods: PCAMethods
    whiten: bool

    def routes(self, specs: Sequence[Self], rows: Source) -> list[Route]:
        (n_rows, width), methods = rows.shape, self.methods
        self.require_k_within(width, "columns (n_features={})")
        self.require_rows(n_rows)
        most = likely = self.n_atoms or min(n_rows, width)
        sizes = [most]
        if self.goal.is_fraction:  # K is not known yet, so take the most room that there is
            sizes += [size for size in tuning.COMPONENT_LIMITS if size < most]
            likely = min(most, tuning.LIKELY_COMPONENTS)

        def route(most: int, is_krylov: bool) -> Route:
            demand = self._demand(rows, most + tuning.EXTRA_PROBES if is_krylov else None)
            return Route(_NAMES[is_krylov], demand, partial(self._fit, specs, most, is_krylov))

        scatter, krylov = [route(most, False)], [route(n, True) for n in sizes]
        if not (methods.scatter and methods.krylov):
            return scatter if methods.scatter else krylov
        n_probes = likely + tuning.EXTRA_PROBES
        if n_probes * tuning.BASIS_PROBES >= 2 * width:  # Krylov's basis would save no memory
            return scatter
        costs = n_rows, width, rows.row_entries, n_probes, rows.is_sparse
        is_cheaper = width <= tuning.PCA_NARROW_WIDTH or tuning.is_scatter_cheaper(*costs)
        return scatter + krylov if is_cheaper else krylov

    @one_blas_thread()
    def learn(self, earlier: Result, rows: Source, weights: Source | None, run: Run) -> Result:
        self.require_k_within(rows.shape[1], "columns (n_features={})")
        blocks = Blocks.planned(rows, weights, self._demand(rows, None), run).opened(run)
        moments = moments_of(blocks, range(len(blocks)), run)
        moments = earlier.stream + moments if earlier.stream else moments
        dtype = rows.dtype
        # A few first rows can make a column seem large, which must not widen the model for good.
        if earlier.model and earlier.model.mean_remainder is None:
            dtype = np.result_type(earlier.model.mean, dtype)
        result = self._result(self.goal.diagonalise(moments), blocks, dtype, run)
        # This loss is exact, unless an earlier fit read only a part of its rows.
        return replace(result, stream=moments, is_estimate=earlier.is_estimate)

    @one_blas_thread()
    def _fit(
        self, specs: Sequence[Self], most: int, is_krylov: bool, blocks: Blocks, run: Run
    ) -> list[Result]:
        of_time = tuning.TIME_FOR_KRYLOV_PASS if is_krylov else tuning.TIME_FOR_MOMENTS
        share = share_to_read(blocks, self.methods.share, of_time, run)
        which = blocks.spread(max(share, min(most / blocks.n_weighted, 1)))
        goal, methods, moments, in_float32 = self.goal, self.methods, None, False
        if is_krylov:
            spectrum = by_krylov(goal, blocks, which, most, methods.most_passes, run)
        else:
            spectrum, moments, in_float32 = by_scatter(goal, blocks, which, methods.float32, run)
        losses, variance = None, 0.0
        if len(which) < len(blocks):
            losses, variance = estimated_losses(spectrum, blocks, which, run)
            if moments:  # what the unread blocks add to the loss stays in the trace
                unseen = max(losses[-1] - spectrum.losses[-1], 0) * moments.weight
                moments = replace(moments, trace=moments.trace + unseen)

        def result(spec: Self) -> Result:
            count = len(spectrum.values) if spec is self else spec.n_atoms
            own = spectrum.first(count)
            if losses is not None:
                own = replace(own, losses=(*own.losses[:-1], float(losses[count - 1])))
            found = self._result(own, blocks, blocks.source.dtype, run)
            return replace(
                found,
                # A wider matrix would dwarf the rest of the model's file.
                stream=moments if blocks.source.shape[1] <= tuning.PCA_NARROW_WIDTH else None,
                solver=_NAMES[is_krylov],
                is_estimate=losses is not None,
                in_float32=in_float32,
                doubts=self._doubts(found, variance if self.goal.center else 0.0),
            )

        return list(map(result, specs))

    def _result(self, spectrum: Spectrum, blocks: Blocks, dtype: np.dtype, run: Run) -> PCAResult:
        moments, values, loss = spectrum.moments, spectrum.values, spectrum.losses[-1]
        # n − 1 for counts, without letting weights that sum to 1 divide by zero.
        freedom = moments.weight - min(moments.weight / moments.n_rows, 1) or moments.weight
        dtype = np.dtype(np.float64) if spectrum.is_graded else dtype
        n_left = moments.most_components - len(values)
        model = Subspace(
            atoms=np.ascontiguousarray(_with_fixed_signs(spectrum.vectors.T), dtype),
            mean=moments.mean.astype(dtype),
            variances=values / freedom,
            noise_variance=float(loss * moments.weight / freedom / n_left) if n_left > 0 else 0.0,
            whiten=self.whiten,
            mean_remainder=spectrum.mean_remainder,
        )
        return PCAResult(
            model,
            loss=loss,
            history=spectrum.losses,
            n_passes=blocks.passes(run),
            converged=spectrum.converged,
            solver=_NAMES[False],
            eigenvalues=values,
            trace=moments.total,
        )

    def _doubts(self, result: Result, variance: float) -> list[Warning]:
        found, methods = if_subspace_worse_than_mean(result.loss, variance), self.methods
        n_passes = len(result.history)
        if not result.converged and (n_passes >= methods.most_passes or methods.share < 1):
            words = f"The components are not yet within tol={self.goal.tol} after {n_passes} passes"
            found.append(ConvergenceWarning(f"{words}. Raise max_iter."))
        if self.whiten and (lost := np.flatnonzero(result.model.deviations == 0).tolist()):
            names = f"components {lost[0]} to {lost[-1]}" if lost[1:] else f"component {lost[0]}"
            why = "the variance there is too small to tell from rounding, so the codes are 0."
            found.append(UserWarning(f"Whitening drops {names} (counting from 0): {why}"))
        return found

    def _demand(self, rows: Source, n_probes: int | None) -> Demand:
        """Without probes, the summary is the whole scatter matrix."""
        width, entries, is_timed = rows.shape[1], rows.row_entries, self.max_time is not None
        columns = min(n_probes or width, width)
        summary = 8 * width * columns
        return Demand(
            row_work=(entries + 1) * (columns + tuning.MOMENTS_OVERHEAD),
            row_bytes=8 * (entries + columns if n_probes else entries),  # centred rows, in float64
            task_bytes=2 * summary if rows.is_sparse else 0,
            summary_bytes=summary,
            client_bytes=4 * summary * (tuning.BASIS_PROBES + 1 if n_probes else 1),
            rereads=bool(n_probes) and self.methods.share == 1 and not is_timed,
            is_partial=self.methods.share < 1 or (is_timed and not rows.resident),
        )


def _with_fixed_signs(components: np.ndarray) -> np.ndarray:
    """Make each row's largest entry positive; of near ties, which rounding reorders, the first."""
    sizes = np.abs(components)
    leaders = np.argmax(sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-6), axis=1)
    return components * np.sign(components[np.arange(len(components)), leaders])[:, None]

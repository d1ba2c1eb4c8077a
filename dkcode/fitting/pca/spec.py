"""The spec of PCA: run the method that the plan chose, and make a result of its spectrum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting.doubts import if_subspace_worse_than_mean
from dkcode.fitting.fits import Result, Route, Spec, fit
from dkcode.fitting.partial_reads import share_to_read
from dkcode.fitting.pca.gram import by_gram
from dkcode.fitting.pca.in_memory import by_lanczos_in_memory
from dkcode.fitting.pca.methods import Goal, by_krylov, by_scatter, estimated_losses, moments_of
from dkcode.fitting.pca.ways import Chooser, Way
from dkcode.fitting.solvers import PCAMethods
from dkcode.io.sources import Source
from dkcode.maths.spectrum import Spectrum
from dkcode.matrices import slices
from dkcode.models.subspace import Subspace
from dkcode.runtime import Blocks, BudgetError, Run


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
        self.require_k_within(rows.shape[1], "columns (n_features={})")
        self.require_rows(rows.shape[0])
        return [
            Route(way.name, way.demand, partial(self._fit, specs, way))
            for way in self._chooser(rows).ways()
        ]

    @one_blas_thread()
    def learn(self, earlier: Result, rows: Source, weights: Source | None, run: Run) -> Result:
        self.require_k_within(rows.shape[1], "columns (n_features={})")
        blocks = Blocks.planned(rows, weights, self._chooser(rows).scatter().demand, run).opened(
            run
        )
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
    def _fit(self, specs: Sequence[Self], way: Way, blocks: Blocks, run: Run) -> list[Result]:
        goal, methods, most = self.goal, self.methods, way.most
        share = share_to_read(blocks, methods.share, way.time_to_read, run)
        which = blocks.spread(max(share, min(most / blocks.n_weighted, 1)))
        moments, in_float32 = None, False
        spectrum: Spectrum | None
        match way.name:
            case "full" if way.diagonalises_gram:
                moments = moments_of(blocks, which, run.stage("moments"))
                spectrum = by_gram(goal, blocks, which, run) or goal.diagonalise(moments)
            case "full":
                spectrum, moments, in_float32 = by_scatter(
                    goal, blocks, which, methods.float32, run
                )
            case "krylov":
                spectrum = by_krylov(goal, blocks, which, most, methods.most_passes, run)
            case "gram":
                spectrum = by_gram(goal, blocks, which, run)
            case _:
                spectrum, in_float32 = by_lanczos_in_memory(goal, most, blocks, methods, run)
        if spectrum is None:
            return self._fit_without(specs, way, blocks, run)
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
                solver=way.name,
                is_estimate=losses is not None,
                in_float32=in_float32,
                doubts=self._doubts(found, variance if self.goal.center else 0.0),
            )

        return list(map(result, specs))

    def _fit_without(
        self, specs: Sequence[Self], failed: Way, blocks: Blocks, run: Run
    ) -> list[Result]:
        """Plan again, among the methods that are left. The clock runs on, and weights have aged."""
        may_use_gram = self.methods.gram and failed.name != "gram"
        methods = self.methods._replace(scatter=True, krylov=True, gram=may_use_gram, lanczos=False)
        others = [replace(spec, methods=methods, max_time=None, half_life=None) for spec in specs]
        try:
            return fit(others, blocks.source, blocks.weights, run.part(f"after {failed.name}"))
        except BudgetError as error:
            if failed.name != "gram":
                raise
            raise BudgetError(
                "Some columns or rows dwarf the others, and the Gram matrix would round those "
                'away. Scale the columns, as with open_data(..., scale="standard"), or make room '
                f"for another solver. {error}"
            ) from None

    def _result(self, spectrum: Spectrum, blocks: Blocks, dtype: np.dtype, run: Run) -> PCAResult:
        moments, values, loss = spectrum.moments, spectrum.values, spectrum.losses[-1]
        # n − 1 for counts, without letting weights that sum to 1 divide by zero.
        freedom = moments.weight - min(moments.weight / moments.n_rows, 1) or moments.weight
        dtype = np.dtype(np.float64) if spectrum.is_graded else dtype
        n_left = moments.most_components - len(values)
        model = Subspace(
            atoms=_with_fixed_signs(spectrum.vectors.T, dtype),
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
            solver="full",
            eigenvalues=values,
            trace=moments.total,
        )

    def _doubts(self, result: Result, variance: float) -> list[Warning]:
        found, methods = if_subspace_worse_than_mean(result.loss, variance), self.methods
        n_iter = len(result.history)
        if not result.converged and (n_iter >= methods.most_passes or methods.share < 1):
            words = f"The components are not yet within tol={self.goal.tol} after {n_iter}"
            found.append(ConvergenceWarning(f"{words} iterations. Raise max_iter."))
        if self.whiten and (lost := np.flatnonzero(result.model.deviations == 0).tolist()):
            names = f"components {lost[0]} to {lost[-1]}" if lost[1:] else f"component {lost[0]}"
            why = "the variance there is too small to tell from rounding, so the codes are 0."
            found.append(UserWarning(f"Whitening drops {names} (counting from 0): {why}"))
        return found

    def _chooser(self, rows: Source) -> Chooser:
        return Chooser(rows, self.goal, self.methods, is_timed=self.max_time is not None)


def _with_fixed_signs(components: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Make each row's largest entry positive; of near ties, which rounding reorders, the first."""
    fixed = np.empty(components.shape, dtype)
    for part in slices(len(fixed), max(tuning.SIGN_NUMBERS // fixed.shape[1], 1)):
        sizes = np.abs(own := components[part])
        leaders = np.argmax(sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-6), axis=1)
        np.multiply(own, np.sign(own[np.arange(len(own)), leaders])[:, None], out=fixed[part])
    return fixed

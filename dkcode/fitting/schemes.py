"""The spec of k-means, NMF and every other scheme that the pipeline fits as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dkcode import tuning
from dkcode.fitting import doubts, pipeline
from dkcode.fitting.fits import Result, Route
from dkcode.fitting.online import SchemeLearner, stream_after
from dkcode.fitting.partial_reads import share_to_read
from dkcode.fitting.problem import Problem, Solution
from dkcode.fitting.stream import learn_from_batch
from dkcode.io.sources import Source
from dkcode.maths.codebooks.named import LpBall
from dkcode.matrices import Block, squared_lengths
from dkcode.models.base import Model
from dkcode.models.centres import ClusterCentres, on_sphere
from dkcode.models.dictionary import Dictionary
from dkcode.runtime import Blocks, Demand, Prepare, Run


@dataclass(frozen=True, kw_only=True)
class SchemeSpec(Problem):
    has_sparse_codes: bool = False
    #: Whether the radius of an `LpBall` is to be the rows' root-mean-square length.
    measures_radius: bool = False

    def for_rows(self, rows: Source) -> Self:
        """Settle K, and check `init` against the rows."""
        init, width = self.init, rows.shape[1]
        n_atoms = self.n_atoms or (width if isinstance(init, str) else len(init))
        if not isinstance(init, str) and init.shape != (n_atoms, width):
            raise ValueError(
                f"init has shape {init.shape}, but {self.k_name}={n_atoms} and "
                f"{width} features need {(n_atoms, width)}."
            )
        return replace(self, n_atoms=n_atoms)

    def require_rows(self, n_rows: int) -> None:
        if self.stages.learns or isinstance(self.init, str):
            super().require_rows(n_rows)

    def routes(self, specs: Sequence[Self], rows: Source) -> list[Route]:
        specs = [spec.for_rows(rows) for spec in specs]
        self.require_rows(rows.shape[0])
        demand, largest = Demand.together([spec.demand(rows) for spec in specs]), specs[-1]
        return [Route(largest.stages.name, demand, partial(_fit, specs))]

    def learn(self, earlier: Result, rows: Source, weights: Source | None, run: Run) -> Result:
        return learn_from_batch(SchemeLearner, self, earlier, rows, weights, run)

    def measured(self, blocks: Blocks, run: Run, earlier_weight: float = 0.0) -> Self:
        """Measure the radius, if it is left to the data. The present one is for earlier rows."""
        if not (self.measures_radius and isinstance(ball := self.objective.codebook, LpBall)):
            return self
        run = run.stage("measure radius")
        share = share_to_read(blocks, self.stages.share, tuning.TIME_TO_MEASURE, run)
        energy, weight = blocks.reduce(_energy, run, blocks.spread(share))
        mean = (earlier_weight * ball.radius**2 + energy) / (earlier_weight + weight or 1)
        ball = replace(ball, radius=float(np.sqrt(mean)))
        return replace(self, objective=replace(self.objective, codebook=ball))

    def result(self, fit: Solution, rows: Source, n_passes: int) -> Result:
        score, scale = fit.score, self.objective.reported_scale
        return Result(
            self._model(fit.atoms),
            loss=float(score.loss / score.weight),
            total_loss=float(score.loss),
            objective=float(scale * score.total / score.weight),
            history=scale * np.array(fit.losses),
            n_passes=n_passes,
            converged=bool(fit.converged),
            is_estimate=fit.is_estimate,
            labels=np.concatenate(score.labels) if score.labels else None,
            doubts=self._doubts(fit, rows),
        )

    def _doubts(self, fit: Solution, rows: Source) -> list[Warning]:
        found = doubts.of_codes(fit, self.objective)
        return found or doubts.if_still_gaining(fit, self.stages.pass_budget, self.tol)

    def _model(self, atoms: np.ndarray) -> Model:
        return Dictionary(atoms, self.objective.codebook, self.has_sparse_codes, check=self.check)


@dataclass(frozen=True, kw_only=True)
class KMeansSpec(SchemeSpec):
    k_name: str = "n_clusters"
    is_spherical: bool = False

    @property
    def prepare(self) -> Prepare:
        return on_sphere if self.is_spherical else self.check

    def demand(self, rows: Source) -> Demand:
        copied = rows.bytes_a_row(8) if self.is_spherical else 0
        return replace(super().demand(rows), row_bytes=copied)

    def _doubts(self, fit: Solution, rows: Source) -> list[Warning]:
        return doubts.of_centres(fit, self.objective, rows.dtype, self.is_spherical)

    def _model(self, atoms: np.ndarray) -> Model:
        return ClusterCentres(atoms, self.is_spherical, check=self.check)


def _fit(specs: Sequence[SchemeSpec], blocks: Blocks, run: Run) -> list[Result]:
    objective, rows = specs[-1].measured(blocks, run).objective, blocks.source
    specs = [replace(spec, objective=objective) for spec in specs]
    results = []
    for spec, fit in zip(specs, pipeline.solve(specs, blocks, run), strict=True):
        stream = stream_after(fit, rows, objective, spec.stages.learns)
        results.append(replace(spec.result(fit, rows, blocks.passes(run)), stream=stream))
    return results


def _energy(block: Block) -> np.ndarray:
    return np.array([block.weights @ squared_lengths(block.rows), block.weights.sum()])

"""The parameters and results of every estimator that is fitted by alternation."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_clusterer
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array

from dkcode import caller, parameters
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.estimators.base import CodingEstimator, Job
from dkcode.estimators.streaming import going_on
from dkcode.fitting.online import Online, without_rows
from dkcode.fitting.pipeline import fit_together
from dkcode.fitting.specs import Fit, Score, Settings
from dkcode.fitting.stream import Stream, no_rows, reservoir_size
from dkcode.io.sources import Source
from dkcode.maths.seeding import SEEDINGS
from dkcode.maths.stand_ins import stand_ins
from dkcode.maths.statistics import Anchor, Points
from dkcode.matrices import dense
from dkcode.runtime.blocks import Blocks
from dkcode.runtime.plan import Demand


class AlternatingEstimator(CodingEstimator):
    solver: str
    init: Any
    max_iter: float | None
    batch_size: int | None

    def _settings(self, name: str, count: Any, rows: Source, **changes: Any) -> Settings:
        """`count` is the value of the parameter `name`: K, or None for as many as are given."""
        width, n_atoms = rows.shape[1], parameters.optional_integer(name, count, 1)
        given = {"n_init": "auto"} | self.get_params(deep=False) | changes
        init, n_init = given["init"], given["n_init"]
        if isinstance(init, str) or callable(init) or init is None:
            init = parameters.choice("init", init, SEEDINGS)
            n_atoms = n_atoms or width
        else:
            init = self._given_atoms()
            n_atoms = n_atoms or len(init)
            if init.shape != (n_atoms, width):
                raise ValueError(
                    f"init has shape {init.shape}, but {name}={n_atoms} and "
                    f"{width} features need {(n_atoms, width)}."
                )
        solver = parameters.choice("solver", given["solver"], ("auto", "full", "minibatch"))
        return Settings(
            n_atoms,
            solver,
            init,
            1 if n_init == "auto" else parameters.integer("n_init", n_init, 1),
            None if self.max_iter is None else parameters.passes(self.max_iter, solver, 0),
            parameters.non_negative("tol", given["tol"]),
            parameters.optional_integer("batch_size", self.batch_size, 1),
            is_timed=self._max_time() is not None,
        )

    def _require_rows(self, n_rows: int) -> None:
        name = "n_clusters" if is_clusterer(self) else "n_components"
        count = getattr(self, name) or 0
        if count > n_rows and (self.max_iter != 0 or isinstance(self.init, str)):
            raise ValueError(
                f"{name}={count} is more than the number of rows (n_samples={n_rows})."
            )

    def _fit_together(self, models: list[Any], job: Job) -> None:
        """Each model gives its `_solver`, and takes its result in `_adopt`."""
        demand = Demand.together([model._solver(job.rows).demand(job.rows) for model in models])
        self._require_rows(job.rows.shape[0])
        blocks = self._blocks(job, demand)
        self._measure(models, blocks, 0.0)
        solvers = [model._solver(job.rows) for model in models]
        fits = fit_together(solvers, blocks, job.rng, job.report)
        for model, solver, fit in zip(models, solvers, fits, strict=True):
            model._record(fit, blocks.passes)
            model._adopt(fit, job.rows)
            model._stream = _stream_after(fit, job.rows, solver.scheme.codebook.mixes_atoms)

    def _learn(self, job: Job, ageing: float) -> None:
        before, job = going_on(self._stream, job, ageing)
        solver, is_fitted = self._solver(job.rows), self.__sklearn_is_fitted__()
        n_atoms, init, rng = solver.settings.n_atoms, solver.settings.init, job.rng
        atoms = None if isinstance(init, str) else solver.from_given(init, job.rows.dtype)
        if is_fitted:
            self._require_same_k(n_atoms)
            atoms = self.components_.astype(np.result_type(self.components_, job.rows.dtype))
        size = reservoir_size(n_atoms, job.rows)
        if isinstance(before.anchor, Anchor):  # now, as the batch may change the codebook's radius
            codebook, operators = solver.scheme.codebook, solver.scheme.operators
            with one_blas_thread():
                before = replace(before, anchor=stand_ins(before.anchor, codebook, operators, rng))
        demand = replace(solver.demand(job.rows), least_sample=size, wanted_sample=2 * size)
        self._measure([self], blocks := self._blocks(job, demand), before.weight)
        online = Online(self._solver(job.rows), blocks)
        with one_blas_thread():
            errors = self._row_errors() if is_fitted else None
            stream, atoms = online.learn(before, atoms, size, errors, rng)
            sums: Any = stream.memory
            score = replace(Score.of(sums), weight=stream.weight)
            fit = Fit(atoms, score, (sums.loss / stream.weight,), False, sums.code_gram, True)
            self._record(fit, blocks.passes)
            self._adopt(fit, job.rows)
            self._stream = stream.thinned(size, self._judges, rng)

    def _stream_without_rows(self) -> Any:
        with one_blas_thread():
            return self._stream and without_rows(self._stream, self.components_)

    def _drop_init(self, n_atoms: int) -> None:
        if self._encodes_with_init():
            self.init = self.components_
        elif not isinstance(self.init, str):
            self.init = "k-means++"
            if getattr(self, "n_components", n_atoms) is None:  # K came from init
                self.set_params(n_components=n_atoms)

    def _encodes_with_init(self) -> bool:
        is_given = not isinstance(self.init, str) and self.max_iter == 0
        return is_given and self.__sklearn_is_fitted__()

    def _n_init_rows(self) -> int:
        return np.shape(self.init)[0] if np.ndim(self.init) == 2 else 0

    def _n_rows_held(self) -> int:
        n_rows = len(self._stream.reservoir.weights) if self._stream else 0
        return n_rows if self._encodes_with_init() else n_rows + self._n_init_rows()

    def _blocks(self, job: Job, demand: Demand) -> Blocks:
        if (prepare := self._preparation()) is not self._screen():  # it copies the rows
            demand = replace(demand, row_bytes=job.rows.bytes_a_row(8))
        return Blocks.open(job.rows, job.weights, demand, job.progress, prepare, job.journal)

    def _measure(self, models: list[Any], blocks: Blocks, earlier_weight: float) -> None:
        """Learn from the data whatever the parameters leave to it."""

    def _given_atoms(self) -> np.ndarray:
        atoms = check_array(self.init, accept_sparse=True, input_name="init")
        return np.ascontiguousarray(dense(atoms))

    def _record(self, fit: Fit, n_passes: int) -> None:
        self.loss_, self.history_ = float(fit.score.loss / fit.score.weight), np.array(fit.losses)
        self.loss_is_estimate_ = fit.is_estimate
        self.n_iter_, self.n_passes_, self.converged_ = (
            len(fit.losses),
            n_passes,
            bool(fit.converged),
        )

    def _warn(self, message: str) -> None:
        caller.warn(message, ConvergenceWarning)


def _stream_after(fit: Fit, rows: Source, mixes_atoms: bool) -> Stream:
    """Let the fit's rows count in `partial_fit` without keeping any of them."""
    score = fit.score
    stream = Stream.after_fit(no_rows(rows), score.weight, score.total)
    if mixes_atoms:
        code_gram = fit.code_gram if fit.code_gram.ndim == 2 else np.diag(fit.code_gram)
        return stream.anchored(
            Anchor(fit.atoms, code_gram, score.total, score.weight, score.penalty)
        )
    # A cluster's rows pull on any centre just as their mean does.
    used = score.usage > 0
    means = fit.atoms if used.all() else fit.atoms[used]
    return stream.anchored(Points(means, score.usage[used], score.loss))

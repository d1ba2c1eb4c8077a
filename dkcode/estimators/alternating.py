"""The parameters and results of every estimator that is fitted by alternation."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array

from dkcode import parameters
from dkcode.core.seeding import SEEDINGS
from dkcode.data.blocks import Blocks
from dkcode.data.plan import Demand
from dkcode.data.sources import Source
from dkcode.estimators.base import CodingEstimator, Job
from dkcode.matrices import dense
from dkcode.solvers.fit import Fit, Settings
from dkcode.solvers.together import fit_together


class AlternatingEstimator(CodingEstimator):
    solver: str
    init: Any
    max_iter: int | None
    batch_size: int | None

    def _settings(self, name: str, count: Any, rows: Source, **changes: Any) -> Settings:
        """`count` is the value of the parameter `name`: K, or None for as many as are given."""
        (n_rows, width), n_atoms = rows.shape, parameters.optional_integer(name, count, 1)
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
        if count and n_atoms > n_rows and (self.max_iter != 0 or isinstance(init, str)):
            raise ValueError(
                f"{name}={n_atoms} is more than the number of rows (n_samples={n_rows})."
            )
        return Settings(
            n_atoms,
            parameters.choice("solver", given["solver"], ("auto", "full", "minibatch")),
            init,
            1 if n_init == "auto" else parameters.integer("n_init", n_init, 1),
            parameters.optional_integer("max_iter", self.max_iter, 0),
            parameters.non_negative("tol", given["tol"]),
            parameters.optional_integer("batch_size", self.batch_size, 1),
        )

    def _fit_together(self, models: list[Any], job: Job) -> None:
        """Each model gives its `_solver`, and takes its result in `_adopt`."""
        demand = Demand.together([model._solver(job.rows).demand(job.rows) for model in models])
        if self._preparation() is not self._screen():  # it copies the rows
            demand = replace(demand, row_bytes=job.rows.bytes_a_row(8))
        blocks = Blocks.open(job.rows, job.weights, demand, job.progress, self._preparation())
        self._measure(models, blocks)
        solvers = [model._solver(job.rows) for model in models]
        for model, fit in zip(
            models, fit_together(solvers, blocks, job.rng, job.report), strict=True
        ):
            model._record(fit, blocks.passes)
            model._adopt(fit, job.rows)

    def _measure(self, models: list[Any], blocks: Blocks) -> None:
        """Learn from the data whatever the parameters leave to it."""

    def _given_atoms(self) -> np.ndarray:
        atoms = check_array(self.init, accept_sparse=True, input_name="init")
        return np.ascontiguousarray(dense(atoms))

    def _record(self, fit: Fit, n_passes: int) -> None:
        self.loss_, self.history_ = float(fit.score.loss / fit.score.weight), np.array(fit.losses)
        self.n_iter_, self.n_passes_, self.converged_ = (
            len(fit.losses),
            n_passes,
            bool(fit.converged),
        )

    def _warn(self, message: str) -> None:
        warnings.warn(message, ConvergenceWarning, stacklevel=7)

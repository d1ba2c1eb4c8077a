"""The parameters of every estimator that is fitted by alternation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import check_array

from dkcode import parameters
from dkcode.estimators.base import CodingEstimator
from dkcode.fitting.online import without_rows
from dkcode.fitting.solvers import stages_of
from dkcode.maths.objectives import Objective
from dkcode.maths.seeding import SEEDINGS
from dkcode.matrices import dense


@dataclass(eq=False, repr=False, kw_only=True)
class AlternatingEstimator(CodingEstimator):
    solver: str = "auto"
    init: Any = "k-means++"
    max_iter: float | None = None
    tol: Any = 1e-4
    batch_size: int | None = None
    max_time: float | None = None
    half_life: float | None = None
    random_state: Any = None
    verbose: int = 0

    def _objective(self) -> Objective:
        """Check the parameters that define the scheme, and return its objective."""
        raise NotImplementedError

    def _fields(self) -> dict[str, Any]:
        """Those of a `Problem`, but for K."""
        if isinstance(self.init, str) or callable(self.init) or self.init is None:
            init: Any = parameters.choice("init", self.init, SEEDINGS)
        else:
            init = self._given_atoms()
        n_init, objective = getattr(self, "n_init", "auto"), self._objective()
        return self._common() | {
            "objective": objective,
            "stages": stages_of(self.solver, self.max_iter, objective),
            "init": init,
            "n_init": 1 if n_init == "auto" else parameters.integer("n_init", n_init, 1),
            "tol": parameters.non_negative("tol", self.tol),
            "batch_size": parameters.optional_integer("batch_size", self.batch_size, 1),
        }

    def _given_atoms(self) -> np.ndarray:
        atoms = check_array(self.init, accept_sparse=True, input_name="init")
        return np.ascontiguousarray(dense(atoms))

    def _stream_without_rows(self) -> Any:
        # With max_iter=0 the means stay out: one of a single row would be that row.
        are_off_means = self.max_iter != 0 and self._objective().has_atoms_off_means
        return self._stream and without_rows(self._stream, self.components_, are_off_means)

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

"""What a codebook provides: the bases of all codebooks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.backends.binding import CPU
from dkcode.maths import tiles
from dkcode.maths.encoders import Encoder
from dkcode.maths.polytopes import Polytope, recognise
from dkcode.maths.proximal import ProximalEncoder
from dkcode.maths.statistics import Statistics
from dkcode.matrices import Rows

Summariser = Callable[[Rows, np.ndarray], Statistics]


class Codebook(ABC):
    """Gives each row x the code y that minimises ½‖x − yT‖² + penalty(y) within a set."""

    #: False for a greedy encoder, under which a step of the fit can raise the loss.
    is_exact: ClassVar[bool] = True
    #: False if a code never uses two atoms, and `summariser` gives only the diagonal of YᵀY.
    mixes_atoms: ClassVar[bool] = True
    #: For the first minibatches.
    momentum: ClassVar[float] = tuning.MOMENTUM
    #: Whether atoms get stuck, so that a small fit should try other places for them.
    traps_atoms: ClassVar[bool] = True

    @abstractmethod
    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        """Return codes (m, K), given XTᵀ (m, K) and TTᵀ (K, K) in float64. Change neither."""

    def penalty(self, codes: np.ndarray) -> np.ndarray:
        """Return each code's penalty, shape (m,)."""
        return np.zeros(len(codes))

    @property
    def is_penalised(self) -> bool:
        return type(self).penalty is not Codebook.penalty

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def encoder(self, gram: np.ndarray) -> Encoder:
        """Override this to do once what all rows share, such as factorising `gram`."""
        return partial(self.encode, gram=gram)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        """About the time to encode and summarise one row, in float32 multiply-adds."""
        return tuning.encoding_work(n_atoms, n_entries)

    def scratch_bytes(self, n_atoms: int, width: int) -> int:
        """The memory that a fit's task takes, whatever the number of rows."""
        return tiles.scratch_bytes(n_atoms, width)

    # A subclass may override the rest, only to be faster. Otherwise the objective does this work.

    def summariser(self, atoms: np.ndarray, n_worst: int, sparse: bool) -> Summariser:
        """It runs once a step in each process, and its result on each block."""
        return partial(self.summarise, atoms=atoms, n_worst=n_worst)

    def summarise(
        self, rows: Rows, weights: np.ndarray, atoms: np.ndarray, n_worst: int
    ) -> Statistics:
        """Encode rows and sum what the codes imply."""
        return tiles.Tiler(CPU, self, atoms, issparse(rows)).statistics(rows, weights, n_worst)

    def recode(self, statistics: Statistics, atoms: np.ndarray, dead: np.ndarray) -> Statistics:
        """Hand the worst rows to the `dead` atoms within the same step."""
        return statistics

    @property
    def has_own_sums(self) -> bool:
        methods = type(self).summariser, type(self).summarise
        return not all(method.__module__.startswith("dkcode.") for method in methods)


class PreparedCodebook(Codebook):
    """Defines `encoder`, which does once what all rows share."""

    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        return self.encoder(as_float64(gram))(as_float64(correlations))


class ProximalCodebook(PreparedCodebook):
    """A convex codebook of your own. Define `project`, or both `prox` and `penalty`."""

    def project(self, codes: np.ndarray) -> np.ndarray:
        """Return the nearest allowed code to each row of `codes` (m, K)."""
        raise NotImplementedError(f"{type(self).__name__} must define project or prox.")

    def prox(self, codes: np.ndarray, step: float) -> np.ndarray:
        """Return, for each row z of `codes`, the y that minimises ½‖y − z‖² + step·penalty(y)."""
        return self.project(codes)

    def encoder(self, gram: np.ndarray) -> Encoder:
        polytope = self._polytope(len(gram))
        return ProximalEncoder(gram, self._prox_each, polytope.encoder(gram) if polytope else None)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        effort = tuning.POLYTOPE_EFFORT if self._polytope(n_atoms) else tuning.PROXIMAL_EFFORT
        return super().row_work(n_atoms, n_entries) + effort * super().row_work(n_atoms, 0)

    @property
    def _only_projects(self) -> bool:
        return type(self).prox is ProximalCodebook.prox

    def _polytope(self, n_atoms: int) -> Polytope | None:
        return recognise(self._checked_prox, n_atoms) if self._only_projects else None

    def _prox_each(self, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Call `prox` once for each distinct step."""
        if self._only_projects:
            return self._checked_prox(points)
        codes = np.empty(points.shape)
        for step in np.unique(steps):
            alike = steps == step
            codes[alike] = self._checked_prox(points[alike], float(step))
        return codes

    def _checked_prox(self, points: np.ndarray, step: float = 1.0) -> np.ndarray:
        """Compiled loops take the result, and check no bounds."""
        codes = as_float64(self.prox(points, step))
        if codes.shape != points.shape:
            raise ValueError(
                f"{type(self).__name__} must give codes of shape {points.shape}, not "
                f"{codes.shape}. dkcode.codebooks.check_codebook can tell what is wrong with it."
            )
        return codes


def as_float64(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.float64)

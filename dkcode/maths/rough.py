"""Sums of non-negative codes that are good enough to train on, and several times quicker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dkcode.backends.binding import Backend, Routine
from dkcode.backends.cpu.encoders.active_set import bounded_codes
from dkcode.backends.cpu.encoders.descent import Descent
from dkcode.maths.objectives import Objective, SumsOf, sums_by
from dkcode.maths.tiles import Tiler


@dataclass(frozen=True)
class RoughObjective(Objective):
    """For the codebook `NonNegative`. Its scores are still those of the best codes."""

    #: About the share by which its codes may lose more.
    slack: float

    def summariser(self, atoms: np.ndarray, n_worst: int, sparse: bool) -> SumsOf:
        arguments = self.slack, self.codebook, atoms, n_worst, sparse
        return partial(sums_by, Routine(_bind, *arguments))


def _bind(
    backend: Backend, slack: float, codebook: Any, atoms: Any, n_worst: int, sparse: bool
) -> Any:
    return partial(_RoughTiler(slack, backend, codebook, atoms, sparse).statistics, n_worst=n_worst)


class _RoughTiler(Tiler):
    def __init__(self, slack: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._descent, self._slack = Descent(self._gram, 0, np.inf), slack

    def _encoder(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        return self._codes

    def _codes(self, correlations: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        codes, is_far = self._descent.nearly_best(correlations, lengths, self._slack)
        if is_far.any():
            codes[is_far] = bounded_codes(
                correlations[is_far], self._gram, 0, np.inf, codes[is_far]
            )
        return codes

"""Sums of non-negative codes that are good enough to train on, and several times quicker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dkcode.backends.binding import Backend
from dkcode.backends.cpu.encoders.active_set import bounded_codes
from dkcode.backends.cpu.encoders.descent import Descent
from dkcode.maths.objectives import Objective
from dkcode.maths.tiles import Tiler


@dataclass(frozen=True)
class RoughObjective(Objective):
    """For the codebook `NonNegative`. Its scores are still those of the best codes."""

    @staticmethod
    def _bind(backend: Backend, codebook: Any, atoms: Any, n_worst: int, sparse: bool) -> Any:
        return partial(_RoughTiler(backend, codebook, atoms, sparse).statistics, n_worst=n_worst)


class _RoughTiler(Tiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._descent = Descent(self._gram, 0, np.inf)

    def _encoder(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        return self._codes

    def _codes(self, correlations: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        codes, is_far = self._descent.nearly_best(correlations, lengths)
        if is_far.any():
            codes[is_far] = bounded_codes(correlations[is_far], self._gram, 0, np.inf)
        return codes

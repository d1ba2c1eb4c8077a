"""Codes that are good enough to train on, and several times quicker than the best ones."""

from dataclasses import dataclass

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.encoders.active_set import bounded_encoder
from dkcode.maths.codebooks.named import NonNegative
from dkcode.maths.encoders import Encoder


@dataclass(frozen=True)
class RoughNonNegative(NonNegative):
    def encoder(self, gram: np.ndarray) -> Encoder:
        return bounded_encoder(gram, 0, np.inf, may_be_rough=True)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        return tuning.descent_work(n_atoms, n_entries)

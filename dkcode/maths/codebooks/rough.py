"""Codes that are good enough to train on, and several times quicker than the best ones."""

from dataclasses import dataclass

import numpy as np

from dkcode.backends.cpu.encoders.active_set import bounded_encoder
from dkcode.maths.codebooks.base import Encoder
from dkcode.maths.codebooks.named import NonNegative


@dataclass(frozen=True)
class RoughNonNegative(NonNegative):
    def encoder(self, gram: np.ndarray) -> Encoder:
        return bounded_encoder(gram, 0, np.inf, may_be_rough=True)

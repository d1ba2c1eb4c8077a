"""Codebooks for `CodingScheme`, the bases for your own, and a check of them."""

from dkcode.core.codebooks.base import Codebook
from dkcode.core.codebooks.check import check_codebook
from dkcode.core.codebooks.named import OMP, Lasso, Linear, LpBall, NonNegative
from dkcode.core.codebooks.one_hot import OneHot
from dkcode.core.codebooks.proximal import ProximalCodebook

__all__ = [
    "OMP",
    "Codebook",
    "Lasso",
    "Linear",
    "LpBall",
    "NonNegative",
    "OneHot",
    "ProximalCodebook",
    "check_codebook",
]

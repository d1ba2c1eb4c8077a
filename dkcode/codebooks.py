"""Codebooks for `CodingScheme`, the bases for your own, and a check of them."""

from dkcode.maths.codebooks.base import Codebook, ProximalCodebook
from dkcode.maths.codebooks.check import check_codebook
from dkcode.maths.codebooks.named import OMP, Lasso, Linear, LpBall, NonNegative, OneHot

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

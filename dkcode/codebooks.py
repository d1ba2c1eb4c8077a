"""Codebooks for `CodingScheme`, the bases for your own, and a check of them."""

from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.codebooks.check import check_codebook
from dkcode.maths.codebooks.named import OMP, Lasso, Linear, LpBall, NonNegative
from dkcode.maths.codebooks.one_hot import OneHot
from dkcode.maths.codebooks.proximal import ProximalCodebook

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

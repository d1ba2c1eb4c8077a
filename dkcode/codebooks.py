"""Codebooks for `CodingScheme`, the bases for your own, and a check of them."""

from dkcode.maths.codebooks.base import Codebook as Codebook
from dkcode.maths.codebooks.base import ProximalCodebook as ProximalCodebook
from dkcode.maths.codebooks.check import check_codebook as check_codebook
from dkcode.maths.codebooks.named import OMP as OMP
from dkcode.maths.codebooks.named import Lasso as Lasso
from dkcode.maths.codebooks.named import Linear as Linear
from dkcode.maths.codebooks.named import LpBall as LpBall
from dkcode.maths.codebooks.named import NonNegative as NonNegative
from dkcode.maths.codebooks.named import OneHot as OneHot

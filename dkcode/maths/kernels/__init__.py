"""Mercer kernels, and the mathematics of one block in their Hilbert spaces."""

from dkcode.maths.kernels.calibration import calibrated, in_float64
from dkcode.maths.kernels.centres import Centres, NearestInSpan, score_centres
from dkcode.maths.kernels.features import Features, choose_landmarks, kernel_tiles
from dkcode.maths.kernels.functions import Decaying, Kernel, Precomputed
from dkcode.maths.kernels.gram_sums import membership, mutual_sums, sums_at
from dkcode.maths.kernels.span import SpanPoints

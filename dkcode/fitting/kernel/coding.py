"""Any scheme in a kernel's Hilbert space: choose landmarks, and fit it to the rows' features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting import fits
from dkcode.fitting.fits import Result, Route, Spec
from dkcode.fitting.kernel.landmarks import KernelSettings
from dkcode.fitting.kernel.spec import KernelSpec
from dkcode.fitting.kernel.stream import Summary, with_outside, with_stream
from dkcode.fitting.pca.spec import PCASpec
from dkcode.io.sources import Source
from dkcode.maths.kernels import Features, in_float64
from dkcode.maths.numbering import like_old_atoms
from dkcode.maths.stand_ins import stand_ins, with_same_moments
from dkcode.maths.statistics import Anchor, Points
from dkcode.matrices import Block
from dkcode.models.kernel import KernelCodes, embedded
from dkcode.runtime import Blocks, Run, Weighted, draw_sample


@dataclass(frozen=True, kw_only=True)
class KernelCodingSpec(KernelSpec):
    def require_rows(self, n_rows: int) -> None:
        """Too few rows give no model, and the estimator says so."""

    def routes(self, specs: Sequence[Self], rows: Source) -> list[Route]:
        settings = self.settings(rows)
        return [Route("landmarks", settings.demand(rows), partial(self._fit, specs, settings))]

    def inner_spec(self, features: Features, rows: Source, seed: int) -> Spec:
        n_landmarks = len(features.landmarks)
        if isinstance(self.inner, PCASpec) and self.n_atoms > n_landmarks:
            raise ValueError(
                f"n_components={self.n_atoms} is more than the {n_landmarks} dimensions that the "
                f"landmarks span (n_samples={rows.shape[0]}, n_features={rows.shape[1]})."
            )
        return super().inner_spec(features, rows, seed)

    def n_useful(self, rows: np.ndarray) -> int:
        return len(np.unique(rows, axis=0))  # equal rows span no more dimensions

    def reviewed(
        self, features: Features, spec: Spec, inner: Result, old: Any, known: Weighted | None
    ) -> Result:
        if known:
            overlaps = in_float64(features.kernel).against(features.landmarks)(old.landmarks)
            projected = old.atoms @ old.whitening.T @ overlaps @ features.whitening
            atoms = _aligned(spec, inner.model, projected, features(features.landmarks))
            inner = replace(inner, model=replace(inner.model, atoms=atoms))
        return self._result(features, spec, inner)

    def summary(self, model: Any, rng: np.random.Generator) -> tuple[Features, Summary]:
        def points(rows: np.ndarray, weights: np.ndarray, is_row: np.ndarray) -> Points:
            if isinstance(self.inner, PCASpec):
                return with_same_moments(rows, weights, 2 * model.n_atoms + tuning.SPARE_DIRECTIONS)
            codebook, operators = model.inner.codebook, self.inner.objective.operators
            anchor = Anchor.of(model.atoms, codebook.summarise(rows, weights, model.atoms, 1))
            found = stand_ins(anchor, codebook, operators, rng)
            return Points(found.points, found.weights, found.loss - 2 * found.penalty)

        return model.features, points

    def _fit(
        self, specs: Sequence[Self], settings: KernelSettings, blocks: Blocks, run: Run
    ) -> list[Result]:
        with one_blas_thread():
            drawn = settings.draw(blocks, run, draw_sample, self.may_shift)
            features, _ = settings.features(drawn, run)
        rows, seed = blocks.source, int(run.rng.integers(2**31))
        inners = [spec.inner_spec(features, rows, seed) for spec in specs]
        outside = blocks.reduce(partial(_sum_outside, features), run.stage("outside"))
        mapped = embedded(rows, features, self.check)
        found = fits.fit(inners, mapped, blocks.weights, run.part("inner"))
        results = map(partial(self._result, features), inners, found, strict=True)
        outside /= blocks.total_weight
        return [with_stream(with_outside(result, outside), drawn, blocks) for result in results]

    def _result(self, features: Features, spec: Spec, inner: Result) -> Result:
        model = KernelCodes.of(features, inner.model, self.check)
        fitted = replace(inner, stream=None)
        return replace(fitted, model=model, inner=(spec, fitted))


def _aligned(spec: Any, model: Any, old: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return its atoms, with the numbers and signs of the old atoms that live on in them."""
    new = model.atoms
    if isinstance(spec, PCASpec):  # its order is that of the variances
        signs, shared = np.ones(len(new)), min(len(old), len(new))
        signs[:shared][np.einsum("ij,ij->i", old[:shared], new[:shared]) < 0] = -1
        return new * signs[:, None].astype(new.dtype)
    if len(old) != len(new):
        return new
    return like_old_atoms(model.codebook, spec.objective.operators, old, new, rows)


def _sum_outside(features: Features, block: Block) -> float:
    return block.weights @ features.outside(block.rows, block.start)

"""What the specs of both kernel estimators share."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dkcode import caller, tuning
from dkcode.fitting.fits import Result, Spec
from dkcode.fitting.kernel.landmarks import KernelSettings
from dkcode.fitting.kernel.stream import KernelLearner, Summary
from dkcode.fitting.stream import learn_from_batch
from dkcode.io.sources import Source
from dkcode.maths.kernels import Features, Kernel
from dkcode.runtime import Run, Weighted


@dataclass(frozen=True, kw_only=True)
class KernelSpec(Spec):
    kernel: Kernel
    gamma: float | None
    n_landmarks: int | None
    #: The spec of a fit to the rows' features. An array as its `init` holds plain rows.
    inner: Any
    #: Whether only distances in the Hilbert space matter, so that its origin may be moved.
    may_shift: bool

    @property
    def most_landmarks(self) -> int:
        by_default = max(tuning.LANDMARKS, tuning.LANDMARKS_AN_ATOM * self.n_atoms)
        return self.n_landmarks or by_default

    def require_rows(self, n_rows: int) -> None:
        self.inner.require_rows(n_rows)

    def settings(self, rows: Source) -> KernelSettings:
        found = KernelSettings(self.kernel, self.gamma, min(self.most_landmarks, rows.shape[0]))
        if self.gamma is not None and not self.kernel.has_width:
            caller.warn("gamma is ignored: only rbf, poly, laplacian and chi2 take it.")
        if found.is_stored and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"A precomputed Gram matrix must be square, not {rows.shape}.")
        return found

    def inner_spec(self, features: Features, rows: Source, seed: int) -> Spec:
        """`inner`, made ready for these features of the rows."""
        inner = self.inner
        if not isinstance(init := getattr(inner, "init", ""), str):
            if (width := init.shape[1]) != rows.shape[1]:
                raise ValueError(f"init has {width} columns, but the data has {rows.shape[1]}.")
            inner = replace(inner, init=features(init.astype(rows.dtype)))
        return replace(inner, random_state=seed) if inner.random_state is None else inner

    def learn(self, earlier: Result, rows: Source, weights: Source | None, run: Run) -> Result:
        return learn_from_batch(KernelLearner, self, earlier, rows, weights, run)

    def n_useful(self, rows: np.ndarray) -> int:
        """A stream has no model until this is above K."""
        return len(rows)

    @abstractmethod
    def reviewed(
        self, features: Features, spec: Spec, inner: Result, old: Any, known: Weighted | None
    ) -> Result:
        """Make a result of an inner one. Atoms keep the numbers that the `old` model gave them."""

    @abstractmethod
    def summary(self, model: Any, rng: np.random.Generator) -> tuple[Features, Summary]:
        """Return features in the span of a model's landmarks, and what sums them up for a file."""

"""The parameters of a kernel, which both kernel estimators have."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from dkcode import caller, parameters
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.estimators.base import CodingEstimator, Data, Job
from dkcode.estimators.inputs import as_table
from dkcode.estimators.parts import AbsentPart, code_checksum, describe_part
from dkcode.estimators.streaming import going_on
from dkcode.fitting.kernel.landmarks import KernelSettings, Pilot
from dkcode.fitting.kernel.stream import Reduction, in_span, known_rows, new_features, without_rows
from dkcode.fitting.stream import Stream, reservoir_size
from dkcode.io.checks import refuse_negative
from dkcode.io.sources import Source, in_memory
from dkcode.maths.kernels.features import Features
from dkcode.maths.kernels.functions import KERNELS, Kernel, OwnKernel, Polynomial
from dkcode.maths.kernels.span import SpanPoints
from dkcode.maths.statistics import Statistics, WorstRows
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.journal import Journal
from dkcode.runtime.plan import Demand
from dkcode.runtime.sample import Weighted

_LANDMARKS = 512


class KernelEstimator(CodingEstimator):
    _shared_docs = """\
kernel : str or callable, default="rbf"
    "rbf", "linear", "poly", "laplacian", "cosine" or "chi2", as scikit-learn defines them; a
    function from blocks (m, d) and (n, d) to (m, n); or "precomputed", where X is the Gram matrix.
gamma : float, optional
    For "rbf", "poly", "laplacian" and "chi2". By default it follows the data's scale.
degree : int, default=3
coef0 : float, default=1
    "poly" is (gamma·x·y + coef0) ** degree.
n_landmarks : int, optional
    The most rows whose span stands for the Hilbert space: by default 512, or 4 K if that is more.
    To start an exact fit, 256.
random_state : int, RandomState or Generator, optional
verbose : int, default=0
    Print each iteration's loss to stderr.

Attributes
----------
gamma_ : float or None
origin_ : array
    Subtracted from the rows to save precision. Its type is that of the kernel's values.
landmarks_ : array of shape (r, n_features)
    Training rows; for "precomputed", their numbers.
loss_ : float
    The weighted mean of all training rows' squared errors, in the whole Hilbert space.
history_ : array of shape (n_iter_,)
n_iter_, n_passes_ : int
converged_ : bool
{counts}"""

    kernel: Any
    gamma: float | None
    degree: int
    coef0: float
    n_landmarks: int | None
    landmarks_: np.ndarray

    def _bare_kernel(self) -> Kernel:
        if isinstance(self.kernel, AbsentPart):
            self.kernel.refuse()
        if callable(self.kernel):
            return OwnKernel(function=self.kernel)
        kind: Any = KERNELS[parameters.choice("kernel", self.kernel, KERNELS)]
        if kind is not Polynomial:
            return kind()
        degree = parameters.integer("degree", self.degree, 1)
        return Polynomial(degree=degree, coef0=parameters.non_negative("coef0", self.coef0))

    def _most_landmarks(self, n_atoms: int) -> int:
        wanted = parameters.optional_integer("n_landmarks", self.n_landmarks, 1)
        return wanted or max(_LANDMARKS, 4 * n_atoms)

    def _space(self, rows: Source, n_atoms: int) -> KernelSettings:
        self._refuse_sparse(rows)
        gamma = parameters.optional_positive("gamma", self.gamma)
        n_landmarks = min(self._most_landmarks(n_atoms), rows.shape[0])
        space = KernelSettings(self._bare_kernel(), gamma, n_landmarks)
        if self.gamma is not None and not space.kernel.has_width:
            caller.warn("gamma is ignored: only rbf, poly, laplacian and chi2 take it.")
        if space.is_stored and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"A precomputed Gram matrix must be square, not {rows.shape}.")
        return space

    def _remember(self, kernel: Kernel, landmarks: np.ndarray) -> None:
        self.gamma_ = kernel.gamma if kernel.has_width else None
        self.origin_, self.landmarks_ = kernel.origin, landmarks

    def _leave_stream(self, pilot: Pilot, blocks: Blocks) -> None:
        """Keep the landmarks' candidates, as new rows may call for other landmarks."""
        if pilot.numbers is None:
            (rows, weights), total = pilot.common, blocks.total_weight
            is_partial = not pilot.sample.is_whole or len(rows) < len(pilot.sample)
            if len(self.landmarks_) <= len(rows) and is_partial:
                # Landmarks include rare rows that the sample missed. Each stands for itself.
                own = np.full(len(self.landmarks_), weights.sum() / blocks.n_weighted)
                rows, weights = np.vstack([rows, self.landmarks_]), np.append(weights, own)
            kept = Weighted(rows.copy(), weights * (total / weights.sum()))
            self._stream = Stream.after_fit(kept, total, total * self.loss_)

    def _can_stream(self) -> bool:
        return self.kernel != "precomputed"

    @abstractmethod
    def _plain(self) -> tuple[Any, int]:
        """Return an estimator for the rows' features, and K, or 0 if the data decides it."""

    @abstractmethod
    def _adopt_review(self, plain: Any, features: Features, earlier: Weighted | None) -> None:
        """Take over a fit to features. If there was a model, `earlier` holds rows that it knew."""

    @abstractmethod
    def _reduction(self, rng: np.random.Generator) -> tuple[Features, Reduction]:
        """Return features in the span of this model's landmarks, and what sums them up."""

    def _may_shift(self) -> bool:
        """Whether only distances in the Hilbert space matter."""
        return True

    def _count_rows(self, rows: np.ndarray) -> int:
        """A stream has no model until this is above K."""
        return len(rows)

    def _learn(self, job: Job, ageing: float) -> None:
        """A step in the old landmarks' span would be lost in the next, so only reviews count."""
        before, job = going_on(self._stream, job, ageing)
        (plain, n_atoms), rows, rng = self._plain(), job.rows, job.rng
        space, size = self._space(rows, n_atoms), reservoir_size(n_atoms, rows)
        is_fitted = self.__sklearn_is_fitted__()
        if n_atoms and is_fitted:
            self._require_same_k(n_atoms)
        scratch = 8 * 4 * self._most_landmarks(n_atoms)
        demand = space.with_landmarks(Demand(1, scratch, least_sample=size), rows)
        blocks = Blocks.open(rows, job.weights, demand, job.progress, self._screen())
        errors = self._row_errors() if is_fitted else None
        stream, _ = before.absorb(blocks, size, errors and partial(_losses, errors), errors, rng)
        self._stream, kept = stream, stream.reservoir.rows
        n_rows = len(kept) if is_fitted else self._count_rows(kept)
        if isinstance(stream.anchor, SpanPoints):
            n_rows += len(stream.anchor.mixes.weights)
        is_frozen = is_fitted and plain.max_iter == 0
        if stream.needs_review and n_rows > max(n_atoms, 1) and not is_frozen:
            space = replace(space, n_landmarks=self._most_landmarks(n_atoms))
            earlier = known_rows(before) if is_fitted else None
            stream = stream.as_reviewed(self._review(plain, space, earlier, job))
        elif not is_fitted:
            return
        self.loss_, self.loss_is_estimate_ = float(stream.loss / stream.weight), True
        self.n_passes_ = blocks.passes
        self._stream = stream.thinned(size, self._judges, rng)

    def _review(
        self, plain: Any, space: KernelSettings, earlier: Weighted | None, job: Job
    ) -> float:
        """Fit again, with new landmarks, to all that the stream keeps. Return the total loss."""
        with one_blas_thread():
            features = new_features(self._stream, space, self._may_shift(), job.progress, job.rng)
            source, weights, beyond = in_span(self._stream, features)
        self._prepare(plain, features, job.rows, int(job.rng.integers(2**31)))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            plain._fit_beside([plain], as_table(source), in_memory(weights), Journal())
        with one_blas_thread():
            self._adopt_review(plain, features, earlier if earlier and len(earlier.rows) else None)
        self._record_plain(plain, outside := beyond / weights.sum())
        return (plain.loss_ + outside) * self._stream.weight

    def _prepare(self, plain: Any, features: Features, rows: Source, seed: int) -> None:
        """Make an estimator ready for these features of the rows."""
        if plain._n_init_rows():
            atoms = plain._given_atoms()
            if atoms.shape[1] != rows.shape[1]:
                raise ValueError(
                    f"init has {atoms.shape[1]} columns, but the data has {rows.shape[1]}."
                )
            plain.init = features(self._checked_init(atoms).astype(rows.dtype))
        plain.random_state = seed if plain.random_state is None else plain.random_state
        plain.verbose = plain.verbose or self.verbose

    def _record_plain(self, plain: Any, outside: float) -> None:
        """`outside` is the mean loss that the features leave out."""
        self.loss_ = float(plain.loss_ + outside)
        self.history_ = plain.history_ + outside * getattr(plain, "_objective_scale", 1)
        self.n_iter_, self.converged_ = plain.n_iter_, plain.converged_
        self.n_passes_, self.loss_is_estimate_ = plain.n_passes_, plain.loss_is_estimate_

    def _stream_without_rows(self) -> Any:
        stream = self._stream
        if not stream or not self._n_besides_landmarks(stream.reservoir.rows):
            return stream
        with one_blas_thread():
            rng = np.random.default_rng([stream.seed, stream.n_batches])
            return without_rows(stream, *self._reduction(rng))

    def _n_rows_needed(self) -> int:
        return 0 if self.kernel == "precomputed" else len(self.landmarks_)

    def _n_rows_held(self) -> int:
        others = self._n_besides_landmarks(known_rows(self._stream).rows) if self._stream else 0
        return self._n_rows_needed() + others + self._n_init_rows()

    def _n_besides_landmarks(self, rows: np.ndarray) -> int:
        landmarks = {row.tobytes() for row in self.landmarks_.astype(rows.dtype, copy=False)}
        return len({row.tobytes() for row in rows} - landmarks)

    def _kernel(self) -> Kernel:
        return replace(self._bare_kernel(), gamma=self.gamma_ or 1.0, origin=self.origin_)

    def _screen(self) -> Callable[[Block], Block] | None:
        return _refuse_negative if self.kernel == "chi2" else None

    def _checked_init(self, rows: np.ndarray) -> np.ndarray:
        if self.kernel == "chi2" and rows.min() < 0:
            raise ValueError("init has negative entries, which the chi2 kernel cannot take.")
        return rows

    def _open(self, X: Data) -> Source:
        rows = super()._open(X)
        self._refuse_sparse(rows)
        return rows

    def _refuse_sparse(self, rows: Source) -> None:
        if rows.is_sparse:
            raise TypeError(
                f"{type(self).__name__} takes dense rows, not sparse ones. "
                "Reduce them with PCA first."
            )

    def _require_diagonal(self) -> None:
        if self.kernel == "precomputed":
            raise ValueError("Distances need each row's k(x, x), which a precomputed kernel lacks.")

    def _demand(self, rows: Source, row_bytes: int) -> Demand:
        kernel, n_landmarks, width = self._kernel(), len(self.landmarks_), rows.shape[1]
        tiles = KernelSettings(kernel, None, min(n_landmarks, 2048)).scratch_bytes(width)
        model = sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))
        return Demand(n_landmarks * kernel.entry_work(width), row_bytes, tiles + 2 * model)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {
            "the checksum of the kernel's code": code_checksum(self.kernel)
        }

    def _saved_parameters(self) -> dict[str, Any]:
        settings = super()._saved_parameters()
        return (
            settings
            if isinstance(self.kernel, str)
            else settings | describe_part("kernel", self.kernel)
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.positive_only = self.kernel == "chi2"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _losses(errors_of: Callable[[Block], np.ndarray], block: Block) -> Statistics:
    errors, weights = errors_of(block), block.weights
    worst = WorstRows.among(block.rows, weights, errors, 1)
    return Statistics(np.empty(0), np.empty(0), weights @ errors, weights.sum(), worst)


def _refuse_negative(block: Block) -> Block:
    refuse_negative(block.rows, block.start, "the chi2 kernel", "It is for counts and histograms.")
    return block

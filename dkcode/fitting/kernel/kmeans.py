"""Kernel k-means: in the span of landmarks (Nyström) by the pipeline, or exactly from there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting import pipeline
from dkcode.fitting.doubts import if_clusters_are_empty
from dkcode.fitting.fits import Result, Route, Spec
from dkcode.fitting.kernel.exact import Partition, exact_demand, fit_exactly, warn_if_long
from dkcode.fitting.kernel.gram import ComputedGram, Gram, StoredGram
from dkcode.fitting.kernel.landmarks import KernelSample, KernelSettings
from dkcode.fitting.kernel.spec import KernelSpec
from dkcode.fitting.kernel.stream import Summary, with_stream
from dkcode.fitting.problem import Problem, Solution
from dkcode.fitting.solvers import KernelMethods
from dkcode.io.sources import ArraySource, Source, shaped
from dkcode.maths.kernels import Centres, Features, NearestInSpan, choose_landmarks, score_centres
from dkcode.maths.numbering import order_by_rows
from dkcode.maths.stand_ins import group_means
from dkcode.matrices import Block
from dkcode.models.kernel import KernelCentres
from dkcode.runtime import Blocks, Demand, Drawn, Run, Weighted


@dataclass(frozen=True, kw_only=True)
class KernelKMeansSpec(KernelSpec):
    methods: KernelMethods
    #: `init`, if it gave each row's label.
    labels: np.ndarray | None
    #: An exact fit stops when an iteration gains less than this share, unless it is 0.
    exact_tol: float

    def routes(self, specs: Sequence[Self], rows: Source) -> list[Route]:
        (n_rows, width), settings, methods = rows.shape, self.settings(rows), self.methods
        self._require_usable_init(n_rows, settings, len(specs))
        plain = (spec.inner.for_rows(rows) for spec in specs)
        each = [replace(own, stages=methods.stages, max_time=self.max_time) for own in plain]
        self.require_rows(n_rows)
        fit = partial(self._fit_in_span, each, settings)
        in_span = Route(methods.name_in_span, _demand_in_span(each, settings, rows), fit)
        must_be_exact = methods.must_be_exact or self.labels is not None
        is_cheap = n_rows**2 * self.kernel.entry_work(width) <= tuning.CHEAP_GRAM_WORK
        if not (must_be_exact or (methods.may_be_exact and is_cheap)):
            return [in_span]
        n_landmarks = min(self.n_landmarks or tuning.ROUGH_LANDMARKS, n_rows)
        rough = replace(settings, n_landmarks=n_landmarks)
        demand = exact_demand(_demand_in_span(each, rough, rows), rough, each[-1].n_atoms, rows)
        advice = 'Or use solver="nystroem", which holds no row.'
        exact = Route("exact", demand, partial(self._fit_exactly, each, rough), advice=advice)
        return [exact] if must_be_exact else [exact, in_span]

    def reviewed(
        self, features: Features, spec: Spec, inner: Result, old: Any, known: Weighted | None
    ) -> Result:
        model = KernelCentres.of_atoms(features, atoms := inner.model.atoms, self.check)
        if known:
            was, now = (each.labels(Block(*known, 0)) for each in (old, model))
            atoms = atoms[order_by_rows(was, now, known.weights, len(atoms))]
            model = KernelCentres.of_atoms(features, atoms, self.check)
        return replace(inner, model=model, solver="nystroem", labels=None)

    def summary(self, model: Any, rng: np.random.Generator) -> tuple[Features, Summary]:
        # An exact model has too many landmarks for a span, and the others keep no whitening.
        most = self.most_landmarks
        step = -(-len(model.landmarks) // (tuning.SAVED_CANDIDATES_A_LANDMARK * most))
        candidates = model.landmarks[::step]
        features = choose_landmarks(model.kernel, candidates, np.ones(len(candidates)), most, rng)
        return features, partial(group_means, model.centres.as_atoms(features))

    @one_blas_thread()
    def _fit_in_span(
        self, problems: list[Problem], settings: KernelSettings, blocks: Blocks, run: Run
    ) -> list[Result]:
        drawn = settings.draw(blocks, run, partial(pipeline.draw, problems[-1]), self.may_shift)
        problems, features, sample = _in_span(problems, settings, drawn, run)

        def result(fit: Solution) -> Result:
            return replace(
                self.inner.result(fit, blocks.source, blocks.passes(run)),
                model=KernelCentres.of_atoms(features, fit.atoms, self.check),
                solver=self.methods.name_in_span,
                doubts=_doubts(fit.losses, fit.converged, fit.score.usage),
            )

        fits = pipeline.solve(problems, blocks, run, sample)
        return [with_stream(result(fit), drawn, blocks) for fit in fits]

    @one_blas_thread()
    def _fit_exactly(
        self, problems: list[Problem], settings: KernelSettings, blocks: Blocks, run: Run
    ) -> list[Result]:
        drawn = settings.draw(blocks, run, partial(pipeline.draw, problems[-1]), self.may_shift)
        warn_if_long(drawn, blocks)
        if self.labels is None:
            rough = [replace(problem, stages=self.methods.start) for problem in problems]
            first_labels = partial(_first_labels, rough, settings, drawn, blocks)
            starts = run.stage("starts").once(first_labels)
        else:
            starts = [self.labels.astype(np.int32)]
        gram = (StoredGram if settings.is_stored else ComputedGram).of(blocks, drawn.kernel, run)
        budget, results = self.methods.stages.pass_budget, []
        most = tuning.EXACT_ITERATIONS if budget is None else budget
        for number, (problem, labels) in enumerate(zip(problems, starts, strict=True)):
            own, part = replace(gram, n_clusters=problem.n_atoms), run.part(f"fit {number}")
            found = fit_exactly(own, labels, most, self.exact_tol, part, len(problems) == 1)
            result = self._exact_result(own, found, blocks.passes(run))
            results.append(with_stream(result, drawn, blocks))
        return results

    def _exact_result(self, gram: Gram, found: Partition, n_passes: int) -> Result:
        counted = gram.weights > 0
        labels, landmarks = found.labels[counted], gram.points
        landmarks = landmarks if counted.all() else landmarks[counted]
        shares = gram.weights[counted] / found.counts[labels]
        return Result(
            KernelCentres(shares, gram.kernel, landmarks, found.norms, labels, check=self.check),
            loss=float(np.average(found.errors(gram), weights=gram.weights)),
            total_loss=found.objective,
            history=found.history,
            n_passes=n_passes,
            converged=found.converged,
            solver="exact",
            labels=found.labels,
            doubts=_doubts(found.history, found.converged, found.counts),
        )

    def _require_usable_init(self, n_rows: int, settings: KernelSettings, n_fits: int) -> None:
        labels, is_name = self.labels, isinstance(self.inner.init, str)
        if labels is not None and not self.methods.may_be_exact:
            raise ValueError('Labels as init need solver="exact". Give the others rows instead.')
        known, last = np.arange(self.n_atoms), self.n_atoms - 1
        if labels is not None and (len(labels) != n_rows or not np.isin(labels, known).all()):
            raise ValueError(f"Labels as init must be {n_rows} whole numbers from 0 to {last}.")
        if settings.is_stored and not is_name:
            raise ValueError("With a precomputed kernel, init must be a name or labels.")
        if n_fits > 1 and not (is_name and labels is None):
            raise ValueError("To fit several K, init must be a name.")


def _demand_in_span(problems: list[Problem], settings: KernelSettings, rows: Source) -> Demand:
    features = ArraySource(shaped((rows.shape[0], settings.n_landmarks), rows.dtype))

    def demand(problem: Problem) -> Demand:
        own = settings.with_landmarks(problem.demand(features), rows)
        with_distances = own.row_bytes + 3 * 8 * problem.n_atoms
        return replace(own, row_bytes=with_distances, sample_row_bytes=features.row_bytes)

    return Demand.together(list(map(demand, problems)))


def _in_span(
    problems: list[Problem], settings: KernelSettings, drawn: KernelSample, run: Run
) -> tuple[list[Problem], Features, Drawn]:
    """Choose landmarks. Return the problems in their span, their features, and the sample's."""
    features, for_sample = settings.features(drawn, run)
    init, plain = problems[-1].init, problems[-1].objective
    init = init if isinstance(init, str) else features(init)
    outside = np.average(for_sample.outside(drawn.common.rows, 0), weights=drawn.common.weights)
    objective = NearestInSpan(plain.codebook, plain.operators, features, float(outside))
    sample = drawn.sample.mapped(for_sample, len(features.landmarks), run.stage("features"))
    return [replace(own, objective=objective, init=init) for own in problems], features, sample


def _first_labels(
    problems: list[Problem], settings: KernelSettings, drawn: KernelSample, blocks: Blocks, run: Run
) -> list[np.ndarray]:
    """Label all rows, by given centres or by those that are trained on the sample in a span."""
    if isinstance(init := problems[-1].init, str):
        problems, features, sample = _in_span(problems, settings, drawn, run)
        trained = pipeline.starts_of(problems, sample, run)
        starts = [Centres.of_atoms(features, first.state.atoms) for first, *_ in trained]
    else:
        starts = [Centres.at_rows(drawn.kernel, init)]
    scores = blocks.reduce_each([partial(score_centres, centres, True) for centres in starts], run)
    return [np.concatenate(score.labels) for score in scores]


def _doubts(history: Sequence[float], converged: bool, counts: np.ndarray) -> list[Warning]:
    return if_clusters_are_empty("The kernel sees", counts) if history and converged else []

"""A solver's name becomes a choice of stages. Nothing else reads the name."""

from functools import partial
from math import inf
from typing import Any, NamedTuple

from dkcode import parameters, tuning
from dkcode.fitting.kmeans import KMeansTrainer, claim_rare_clusters
from dkcode.fitting.nmf import NMFTrainer
from dkcode.fitting.problem import Stages
from dkcode.fitting.step import barely_moved, levelled_off, stopped_falling
from dkcode.fitting.training import Trainer
from dkcode.maths.codebooks.named import NonNegative
from dkcode.maths.objectives import Objective
from dkcode.maths.operators import NonNegativeAtoms


class PCAMethods(NamedTuple):
    """The methods that a PCA may choose from, by their cost."""

    scatter: bool
    krylov: bool
    gram: bool
    lanczos: bool
    float32: bool
    #: The share of the blocks that is read, and the most passes over those.
    share: float
    most_passes: float


class KernelMethods(NamedTuple):
    """Kernel k-means is exact where it may be and that is cheap, and always if it must be."""

    may_be_exact: bool
    must_be_exact: bool
    #: The name and the stages of a fit in the landmarks' span.
    name_in_span: str
    stages: Stages
    #: The stages that start an exact fit, and those that review a stream.
    start: Stages
    review: Stages


def stages_of(solver: Any, max_iter: Any, objective: Objective) -> Stages:
    """For a fit by alternation."""
    name = parameters.choice("solver", solver, ("auto", "full", "minibatch"))
    budget = None if max_iter is None else parameters.passes(max_iter, name == "minibatch", 0)
    trainer = _trainer_of(objective)
    train, most_passes = {
        "auto": (trainer.train_thoroughly, tuning.AUTO_PASSES),
        "minibatch": (trainer.train_on_minibatches, tuning.MINIBATCH_PASSES),
        "full": (None, tuning.FULL_PASSES),
    }[name]
    is_kmeans, is_textbook = objective.is_kmeans, name == "full"
    if is_kmeans:
        settled: Any = barely_moved if is_textbook else levelled_off
    else:
        patience = 1 if objective.codebook.is_exact else tuning.GREEDY_PATIENCE
        settled = partial(stopped_falling, patience=patience)
    after_whole = tuning.KMEANS_PASSES_AFTER_WHOLE_SAMPLE if is_kmeans else 0
    return Stages(
        name=name,
        share=min(budget or 1, 1),
        trainer=trainer,
        train=None if budget == 0 else train,
        is_thorough=name == "auto" and budget != 0,
        rounds_to_search=tuning.KMEANS_ROUNDS_TO_SEARCH if is_kmeans else tuning.ROUNDS_TO_SEARCH,
        least_rows_an_atom=tuning.KMEANS_LEAST_BATCH if is_kmeans else tuning.LEAST_BATCH,
        whole_sample_precision=tuning.KMEANS_WHOLE_SAMPLE_PRECISION if is_kmeans else 1,
        learns=budget != 0,
        pass_budget=budget,
        most_passes=most_passes,
        most_shared_passes=most_passes if is_textbook else tuning.SHARED_PASSES,
        passes_after_whole_sample=after_whole if name == "auto" and budget is None else inf,
        is_textbook=is_textbook,
        settled=settled,
        escape=claim_rare_clusters if is_kmeans and not is_textbook else None,
    )


def _trainer_of(objective: Objective) -> type[Trainer]:
    if objective.codebook == NonNegative() and isinstance(objective.operators, NonNegativeAtoms):
        return NMFTrainer
    return KMeansTrainer if objective.is_kmeans else Trainer


def pca_methods(solver: Any, max_iter: Any) -> PCAMethods:
    name = parameters.choice("solver", solver, ("auto", "full", "gram", "krylov", "minibatch"))
    budget = parameters.passes(max_iter, name == "minibatch", 1)
    may_choose = name in ("auto", "minibatch")
    return PCAMethods(
        scatter=may_choose or name == "full",
        krylov=may_choose or name == "krylov",
        gram=may_choose or name == "gram",
        lanczos=may_choose and budget >= 1,
        float32=name == "auto",
        share=min(budget, 1),
        most_passes=budget if budget >= 1 else tuning.KRYLOV_PASSES,
    )


def kernel_methods(solver: Any, max_iter: Any, objective: Objective) -> KernelMethods:
    name = parameters.choice("solver", solver, ("auto", "exact", "nystroem", "minibatch", "full"))
    is_plain = name in ("minibatch", "full")
    stages = stages_of(name if is_plain else "auto", max_iter, objective)
    return KernelMethods(
        may_be_exact=name in ("auto", "exact"),
        must_be_exact=name == "exact",
        name_in_span=name if is_plain else "nystroem",
        stages=stages,
        start=stages_of("auto", None, objective),
        review=stages_of("auto", None if stages.learns else 0, objective),
    )


def can_stream(solver: Any) -> bool:
    """Some solvers need several passes over all the rows."""
    return solver not in ("gram", "krylov", "exact")

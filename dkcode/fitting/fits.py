"""The frame of every fit: plan, open the blocks, and run the solver that the plan chose."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import Any, NamedTuple

import numpy as np

from dkcode import parameters
from dkcode.datasets.cleaning import complete_rows
from dkcode.io.checks import NothingToFit
from dkcode.io.sources import Source, aged
from dkcode.runtime import Blocks, Budget, BudgetError, Demand, Plan, Prepare, Run, make_plan


@dataclass(frozen=True)
class Result:
    """A model and how it was found. Estimators' attributes are copies of these."""

    #: None if a batch gave no model.
    model: Any
    #: What `learn` goes on from.
    stream: Any = None
    #: The weighted mean and the weighted sum of the squared errors, and the mean objective.
    loss: float = nan
    total_loss: float = nan
    objective: float = nan
    history: Sequence[float] | np.ndarray = ()
    #: The rows that counted, in this fit or batch.
    n_rows: int = 0
    n_passes: int = 0
    converged: bool = False
    is_estimate: bool = False
    solver: str = ""
    labels: np.ndarray | None = None
    #: Reasons why it may not be what was meant.
    doubts: Sequence[Warning] = ()
    #: Of a fit in a kernel's space: the spec and the result of the fit to the rows' features.
    inner: tuple[Spec, Result] | None = None


class Route(NamedTuple):
    """One way to make a fit: its solver's name, the memory that it needs, and its work."""

    solver: str
    demand: Demand
    fit: Callable[[Blocks, Run], list[Result]]
    #: Follows the error if there is too little memory.
    advice: str = ""


class Choice(NamedTuple):
    """What a checkpoint keeps of a plan, as a resumed fit may have other memory."""

    solver: str
    place: int  # among the routes
    edges: Sequence[int]
    sample_rows: int


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """An estimator's checked parameters. Each family of estimators has a subclass."""

    #: K, or 0 if the data decides it; and the estimator's name for it.
    n_atoms: int
    k_name: str = "n_components"
    random_state: Any
    is_verbose: bool
    max_time: float | None
    half_life: float | None
    #: Refuses rows that the model cannot take.
    check: Prepare

    @property
    def prepare(self) -> Prepare:
        """Is applied to each block of a fit."""
        return self.check

    def require_rows(self, n_rows: int) -> None:
        """Refuse a K that this many rows cannot serve."""
        self.require_k_within(n_rows, "rows (n_samples={})")

    def require_k_within(self, count: int, of_what: str) -> None:
        if self.n_atoms > count:
            what = of_what.format(count)
            raise ValueError(f"{self.k_name}={self.n_atoms} is more than the number of {what}.")

    @abstractmethod
    def routes(self, specs: Sequence[Any], rows: Source) -> list[Route]:
        """List, best first, the ways to fit all of `specs`, of which this is the last."""

    @abstractmethod
    def learn(self, earlier: Result, rows: Source, weights: Source | None, run: Run) -> Result:
        """Take in one batch. The weights in the earlier stream have decayed already."""


def fit(specs: Sequence[Spec], rows: Source, weights: Source | None, run: Run) -> list[Result]:
    """Fit specs that differ only in K, the largest last, from the same reads."""
    spec = specs[-1]
    if spec.max_time:
        if len(specs) > 1:
            raise ValueError("max_time is for one fit, not for several K together.")
        run.clock.limit(spec.max_time)
    run = run.of_fit(parameters.generator(spec.random_state), spec.is_verbose)
    rows, weights = counted_rows(spec, rows, weights)
    saved, record = run.part("plan").resume(None)
    route, chosen, choice = plan(specs, rows, weights, run.executor.budget(), saved)
    if not saved:
        record(choice)
    blocks = Blocks.cut(rows, weights, chosen, run.executor, spec.prepare)
    results = route.fit(blocks.opened(run), run)
    _require_unchanged(rows, weights)
    return [replace(result, n_rows=rows.shape[0]) for result in results]


def learn(spec: Spec, earlier: Result, rows: Source, weights: Source | None, run: Run) -> Result:
    """Go on from an earlier result with one more batch."""
    run = run.of_fit(parameters.generator(spec.random_state), spec.is_verbose)
    rows, weights = counted_rows(spec, rows, weights)
    if earlier.stream and spec.half_life:
        decay = 0.5 ** (rows.shape[0] / spec.half_life)
        earlier = replace(earlier, stream=earlier.stream.scaled(decay))
    try:
        result = spec.learn(earlier, rows, weights, run)
    except NothingToFit:  # its rows have no weight, but they age the others all the same
        result = Result(None, earlier.stream)
    _require_unchanged(rows, weights)
    return replace(result, n_rows=rows.shape[0])


def plan(
    specs: Sequence[Spec],
    rows: Source,
    weights: Source | None,
    budget: Budget,
    saved: Choice | None = None,
) -> tuple[Route, Plan, Choice]:
    """Take the first route that fits in the budget, or else the `saved` one. It reads nothing."""
    routes = specs[-1].routes(specs, rows)
    if saved:
        named = [route for route in routes if route.solver == saved.solver]
        route = routes[saved.place] if len(named) != 1 else named[0]
        try:
            like = saved.edges, saved.sample_rows
            return route, make_plan(rows, weights, route.demand, budget, like), saved
        except BudgetError as error:
            raise MemoryError(f"The checkpoint was planned for more memory. {error}") from None
    for place, route in enumerate(routes):
        try:
            found = make_plan(rows, weights, route.demand, budget)
            return route, found, Choice(route.solver, place, list(found.edges), found.sample_rows)
        except BudgetError as error:
            refusal = f"{error} {route.advice}".strip()
    raise BudgetError(refusal)


def counted_rows(spec: Spec, rows: Source, weights: Source | None) -> tuple[Source, Source | None]:
    """Leave out the rows that are to be dropped, and let the weights of earlier rows decay."""
    rows, weights = complete_rows(rows, weights)
    return rows, aged(weights, rows.shape[0], spec.half_life)


def _require_unchanged(*sources: Source | None) -> None:
    for source in filter(None, sources):
        source.require_unchanged()

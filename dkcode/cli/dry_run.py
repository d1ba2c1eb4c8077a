"""dkcode fit --dry-run: stop a fit as soon as it has its plan."""

from argparse import Namespace
from itertools import pairwise
from typing import Any

from dkcode.cli.job import describe_table, resources
from dkcode.cli.starting import open_for_fit
from dkcode.cluster.config import read_config
from dkcode.estimators.inputs import open_weights
from dkcode.io.sources import Source
from dkcode.runtime.budget import Budget
from dkcode.runtime.journal import Journal
from dkcode.runtime.plan import Demand, Plan


class _Planned(Exception):
    """Carries the facts of the plan."""


class _Rehearsal(Journal):
    def __init__(self, workers: tuple[tuple[int, int], ...]) -> None:
        super().__init__()
        self._workers = workers

    def plan(self, rows: Source, weights: Source | None, demand: Demand, budget: Budget) -> Plan:
        budget = Budget(budget.client, self._workers) if self._workers else budget
        plan = super().plan(rows, weights, demand, budget)
        tallest = max(stop - start for start, stop in pairwise(plan.edges))
        raise _Planned(
            {
                "solver": demand.solver,
                "blocks": len(plan.edges) - 1,
                "rows_per_block": tallest,
                "memory_per_block": tallest * rows.row_bytes,
                "sample_rows": min(plan.sample_rows, rows.shape[0]),
                "keeps_blocks": plan.keep,
                "memory_needed_per_worker" if budget.workers else "memory_needed": plan.least_limit,
            }
        )


def rehearse(model: Any, earlier: Any, options: Namespace) -> dict[str, Any]:
    """No cluster is started; a file's workers are taken as it describes them."""
    workers: tuple[tuple[int, int], ...] = ()
    if options.cluster and (config := read_config(options.cluster)).kind != "existing":
        options = Namespace(**vars(options) | {"cluster": None})
        if config.memory:
            workers = ((config.memory, config.threads or 1),) * (config.workers or (1, 1))[1]
    with resources(options):
        table = open_for_fit(model, earlier, options)
        weights = open_weights(options.weights, len(table))
        try:
            model._fit_beside([model], table, weights, _Rehearsal(workers))
        except _Planned as planned:
            return describe_table(table) | planned.args[0]
    raise AssertionError("Every fit makes a plan.")

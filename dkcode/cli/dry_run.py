"""dkcode fit --dry-run"""

from argparse import Namespace
from typing import Any

import numpy as np

from dkcode.cli.job import resources, show
from dkcode.cli.starting import open_for_fit
from dkcode.cluster.config import read_config
from dkcode.estimators.access import spec_of
from dkcode.estimators.inputs import open_weights_of
from dkcode.fitting import fits
from dkcode.runtime import Budget, active_executor


def show_plan(model: Any, earlier: Any, options: Namespace) -> None:
    """No cluster is started; a file's workers are taken as it describes them."""
    workers: tuple[tuple[int, int], ...] = ()
    if options.cluster and (config := read_config(options.cluster)).kind != "existing":
        options = Namespace(**vars(options) | {"cluster": None})
        if config.memory:
            _, most_workers = config.workers or (1, 1)
            workers = ((config.memory, config.threads or 1),) * most_workers
    with resources(options):
        table = open_for_fit(model, earlier, options)
        weights = open_weights_of(table, options.weights)
        spec, budget = spec_of(model, table), active_executor().budget()
        rows, weights = fits.counted_rows(spec, table.source, weights)
    budget = Budget(budget.client, workers) if workers else budget
    route, plan, _ = fits.plan([spec], rows, weights, budget)
    tallest = int(np.diff(plan.edges).max())
    facts = {
        "solver": route.solver,
        "blocks": plan.n_blocks,
        "rows_per_block": tallest,
        "memory_per_block": tallest * rows.row_bytes,
        "sample_rows": min(plan.sample_rows, rows.shape[0]),
        "keeps_blocks": plan.keep,
        "memory_needed_per_worker" if budget.workers else "memory_needed": plan.least_limit,
    }
    show(options, table, facts)

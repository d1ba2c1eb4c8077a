"""dkcode update"""

import warnings
from argparse import Namespace
from typing import Any

import dkcode
from dkcode.cli.job import open_table, resources, save_model, show
from dkcode.cli.output import checked_output
from dkcode.datasets import ending
from dkcode.datasets.table import Table
from dkcode.estimators.access import describe_model, forget_ending, recipe_of


def run(options: Namespace) -> None:
    model, output = dkcode.load(options.model), checked_output(options)
    if not hasattr(model, "partial_fit"):
        raise ValueError(f"{options.model} cannot go on: its solver or kernel needs all the rows.")
    if options.half_life is not None:
        model.set_params(half_life=options.half_life)
    start = model.n_samples_seen_ if options.from_row is None else options.from_row
    with resources(options) as meter:
        table = open_table(options, model)
        if start > len(table):
            raise ValueError(
                f"The new rows would start at {start:,}, but {options.data} has {len(table):,}. "
                "If it holds only new rows, add --from-row 0."
            )
        if options.from_row is None:
            _require_rows_seen(model, table, options.data)
        forget_ending(model)  # the start is settled, so partial_fit has nothing to check
        if start == len(table):
            warnings.warn(f"{options.data} has no new rows.", stacklevel=1)
        model.partial_fit(table, sample_weight=options.weights, start=start)
        save_model(model, table, output, options.keep_rows)
        facts = {"first_new_row": start, "new_rows": len(table) - start}
        facts |= meter.facts((len(table) - start) * model.n_passes_)
    show(options, table, describe_model(model, options.keep_rows) | facts | {"output": output})


def _require_rows_seen(model: Any, table: Table, name: str) -> None:
    is_known = ending.is_in_place(recipe_of(model), table, seen := model.n_samples_seen_)
    if is_known is None:
        raise ValueError(
            f"There is no telling whether {name} begins with the {seen:,} rows that the model saw: "
            "those came in several parts or from a lazy array, or their last rows are all alike. "
            f"If it does, add --from-row {seen}. If it holds only new rows, add --from-row 0."
        )
    if not is_known:
        raise ValueError(
            f"The rows before row {seen:,} of {name} are not the last rows that the model saw. "
            "Say where the new rows start, as with --from-row 0."
        )

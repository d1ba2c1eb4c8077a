"""dkcode update"""

import warnings
from argparse import Namespace

import dkcode
from dkcode.cli.job import (
    describe_table,
    open_table,
    resources,
    save_with_last_row,
    show,
)
from dkcode.cli.output import checked_output
from dkcode.estimators.summary import describe_model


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
        mark = model._recipe.last_row if options.from_row is None else None
        if mark is not None and mark != table.checksum_of(start - 1):
            raise ValueError(
                f"Row {start - 1:,} of {options.data} is not the last row that the model saw. "
                "Say where the new rows start, as with --from-row 0."
            )
        if start == len(table):
            warnings.warn(f"{options.data} has no new rows.", stacklevel=1)
        model.partial_fit(table, sample_weight=options.weights, start=start)
        save_with_last_row(model, table, output)
        facts = {"first_new_row": start, "new_rows": len(table) - start}
        facts |= meter.facts((len(table) - start) * model.n_passes_)
    show(describe_table(table) | describe_model(model) | facts | {"output": output}, options.json)

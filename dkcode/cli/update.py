"""dkcode update"""

from argparse import Namespace

import dkcode
from dkcode.cli.job import checked_output, describe_table, open_table, resources, show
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
        model.partial_fit(table, sample_weight=options.weights, start=start)
        model.save(output)
        facts = {"first_new_row": start, "new_rows": len(table) - start}
        facts |= meter.facts((len(table) - start) * model.n_passes_)
    show(describe_table(table) | describe_model(model) | facts | {"output": output}, options.json)

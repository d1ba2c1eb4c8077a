"""dkcode select"""

from argparse import Namespace

import dkcode
from dkcode.cli.fit import estimator_for
from dkcode.cli.job import given, open_table, resources, save_model, show
from dkcode.cli.output import checked_output


def run(options: Namespace) -> None:
    estimator = estimator_for(options, max(options.k))
    output = options.output and checked_output(options)
    settings = given(options, "target", "held_out", "delta", "seed")
    with resources(options):
        data = open_table(options)
        found = dkcode.select_k(estimator, data, options.k, **settings)
        if output and found.k:
            model = found.models[found.k]
            model.n_samples_seen_ = len(data)  # held-out rows too, as `update` goes on from here
            save_model(model, data, output, options.keep_rows)
    table = [row._asdict() for row in found.table]
    facts = {"k": found.k, "reason": found.reason, "passes": found.n_passes, "table": table}
    show(options, data, facts, str(found))
    if output and found.k is None:
        raise ValueError(f"No K is recommended, so {output} was not written.")

"""dkcode select"""

import json
from argparse import Namespace

import dkcode
from dkcode.cli.fit import checked_output, estimator_for
from dkcode.cli.job import resources


def run(options: Namespace) -> None:
    estimator = estimator_for(options, max(options.k))
    output = options.output and checked_output(options)
    settings = {name: getattr(options, name) for name in ("target", "held_out", "delta", "seed")}
    with resources(options):
        found = dkcode.select_k(estimator, options.data, options.k, **settings)
    table = [row._asdict() for row in found.table]
    facts = {"k": found.k, "reason": found.reason, "passes": found.n_passes, "table": table}
    print(json.dumps(facts) if options.json else found)
    if output and found.k is None:
        raise ValueError(f"No K is recommended, so {output} was not written.")
    if output and found.k:
        found.models[found.k].save(output)

"""dkcode certify"""

import json
from argparse import Namespace
from dataclasses import asdict

import dkcode
from dkcode.cli.job import describe_table, open_table, resources


def run(options: Namespace) -> None:
    model = dkcode.load(options.model)
    names = ("delta", "held_out", "radius", "two_sided", "cap")
    with resources(options):
        data = open_table(options, model)
        found = dkcode.certify(model, data, **{n: getattr(options, n) for n in names})
    facts = asdict(found) | {"gap": found.gap, "is_trivial": found.is_trivial}
    print(json.dumps(describe_table(data) | facts) if options.json else f"Read {data}\n{found}")

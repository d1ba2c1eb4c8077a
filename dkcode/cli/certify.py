"""dkcode certify"""

import json
from argparse import Namespace
from dataclasses import asdict

import dkcode
from dkcode.cli.job import resources


def run(options: Namespace) -> None:
    model = dkcode.load(options.model)
    names = ("delta", "held_out", "radius", "two_sided", "cap")
    with resources(options):
        found = dkcode.certify(model, options.data, **{n: getattr(options, n) for n in names})
    facts = asdict(found) | {"gap": found.gap, "is_trivial": found.is_trivial}
    print(json.dumps(facts) if options.json else found)

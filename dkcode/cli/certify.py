"""dkcode certify"""

from argparse import Namespace
from dataclasses import asdict

import dkcode
from dkcode.cli.job import given, open_table, resources, show


def run(options: Namespace) -> None:
    model = dkcode.load(options.model)
    settings = given(options, "delta", "held_out", "radius", "two_sided", "cap")
    with resources(options):
        data = open_table(options, model)
        found = dkcode.certify(model, data, **settings)
    facts = asdict(found) | {"gap": found.gap, "is_trivial": found.is_trivial}
    show(options, data, facts, str(found))

"""dkcode convert"""

from argparse import Namespace

import dkcode
from dkcode import places
from dkcode.cli.job import describe_table, open_table, resources, show


def run(options: Namespace) -> None:
    if places.is_within(options.data, options.output):
        raise ValueError(f"The output {options.output} would overwrite the input {options.data}.")
    with resources(options) as meter:
        table = open_table(options)
        store = dkcode.write_zarr(table, options.output, overwrite=options.overwrite)
        facts = {"chunks": store.chunks} | meter.facts(len(table))
    show(describe_table(table) | facts | {"output": places.resolved(options.output)}, options.json)

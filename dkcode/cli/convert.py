"""dkcode convert"""

from argparse import Namespace

import dkcode
from dkcode.cli.job import open_table, resources, show
from dkcode.cli.output import checked_store


def run(options: Namespace) -> None:
    output = checked_store(options)
    with resources(options) as meter:
        table = open_table(options)
        store = dkcode.write_zarr(table, output, overwrite=options.overwrite)
        facts = {"chunks": store.chunks} | meter.facts(len(table))
    show(options, table, facts | {"output": output})

"""dkcode report"""

from argparse import Namespace

import dkcode
from dkcode.cli.job import open_table, resources, show
from dkcode.cli.output import checked_output
from dkcode.plot.report import write_report


def run(options: Namespace) -> None:
    model, output = dkcode.load(options.model), checked_output(options)
    with resources(options):
        table = open_table(options, model) if options.data else None
        write_report(output, [(options.model, model)], table, options.held_out)
    show(options, table, {"output": output})

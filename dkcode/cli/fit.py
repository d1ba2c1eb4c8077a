"""dkcode fit"""

import sys
from argparse import Namespace
from typing import Any

import dkcode
from dkcode import places
from dkcode.cli.job import given, resources, save_model, show
from dkcode.cli.options import SCHEMES
from dkcode.cli.output import checked_output
from dkcode.cli.starting import model_to_start_from, open_for_fit
from dkcode.estimators.access import describe_model

_OPTIONS = (
    *("solver", "init", "max_iter", "tol", "batch_size", "max_time", "half_life"),
    *("spherical", "whiten", "center", "atoms", "p", "radius", "alpha", "n_nonzero_coefs"),
    *("kernel", "gamma", "degree", "coef0", "n_landmarks"),
)


def run(options: Namespace) -> None:
    earlier = model_to_start_from(options)
    if earlier is None and options.k is None:
        raise ValueError("Give -k, the number of clusters, components or atoms.")
    model = estimator_for(options, len(earlier.components_) if options.k is None else options.k)
    output = checked_output(options)
    if options.dry_run:
        from dkcode.cli.dry_run import show_plan  # it imports the cluster's code

        return show_plan(model, earlier, options)
    checkpoint = None if options.no_checkpoint else options.checkpoint or f"{output}.checkpoint"
    if checkpoint and places.exists(checkpoint):
        print(f"dkcode: found the checkpoint {places.shown(checkpoint)}", file=sys.stderr)
    with resources(options) as meter:
        table = open_for_fit(model, earlier, options)
        model.fit(table, sample_weight=options.weights, checkpoint=checkpoint)
        save_model(model, table, output, options.keep_rows)
        if checkpoint and places.exists(checkpoint):
            system, path = places.file_system(checkpoint)
            system.rm_file(path)
        facts = meter.facts(len(table) * model.n_passes_)
    show(options, table, describe_model(model, options.keep_rows) | facts | {"output": output})


def estimator_for(options: Namespace, count: Any) -> Any:
    model = getattr(dkcode, SCHEMES[options.scheme])(count, random_state=options.seed)
    settings = given(options, *_OPTIONS)
    for name in settings.keys() - model.get_params():
        flag = {"center": "--no-center", "p": "-p"}.get(name, f"--{name.replace('_', '-')}")
        owners = [s for s, kind in SCHEMES.items() if name in getattr(dkcode, kind)().get_params()]
        raise ValueError(f"{flag} applies only to {', '.join(owners)}.")
    return model.set_params(verbose=int(options.verbose), **settings)

"""dkcode fit"""

import sys
from argparse import Namespace
from typing import Any

import numpy as np

import dkcode
from dkcode import places
from dkcode.cli.job import (
    describe_table,
    open_table,
    resources,
    save_with_last_row,
    show,
)
from dkcode.cli.options import SCHEMES
from dkcode.cli.output import checked_output
from dkcode.data.formats import is_data
from dkcode.estimators.summary import describe_model

_OPTIONS = (
    *("solver", "init", "max_iter", "tol", "batch_size", "max_time", "half_life"),
    *("spherical", "whiten", "center", "atoms", "p", "radius", "alpha", "n_nonzero_coefs"),
    *("kernel", "gamma", "degree", "coef0", "n_landmarks"),
)


def run(options: Namespace) -> None:
    atoms = None if options.init is None else _read_atoms(options.init, options.k)
    if atoms is None and options.k is None:
        raise ValueError("Give -k, the number of clusters, components or atoms.")
    count = options.k if atoms is None or options.k is not None else len(atoms)
    model = estimator_for(options, count)
    if atoms is not None:
        model.set_params(init=atoms)
    output = checked_output(options)
    if options.dry_run:
        from dkcode.cli.dry_run import rehearse

        return show(rehearse(model, options), options.json)
    checkpoint = None if options.no_checkpoint else options.checkpoint or f"{output}.checkpoint"
    if checkpoint and places.resolved(checkpoint) == output:
        raise ValueError("The checkpoint and the output must be different files.")
    if checkpoint and places.exists(checkpoint):
        print(f"dkcode: found the checkpoint {places.shown(checkpoint)}", file=sys.stderr)
    with resources(options) as meter:
        table = open_table(options)
        model.fit(table, sample_weight=options.weights, checkpoint=checkpoint)
        save_with_last_row(model, table, output)
        if checkpoint and places.exists(checkpoint):
            system, path = places.file_system(checkpoint)
            system.rm_file(path)
        facts = meter.facts(len(table) * model.n_passes_)
    show(describe_table(table) | describe_model(model) | facts | {"output": output}, options.json)


def estimator_for(options: Namespace, count: Any) -> Any:
    model = getattr(dkcode, SCHEMES[options.scheme])(count, random_state=options.seed)
    known = model.get_params()
    given = {name: value for name in _OPTIONS if (value := vars(options).get(name)) is not None}
    for name in given.keys() - known:
        flag = {"center": "--no-center", "p": "-p"}.get(name, f"--{name.replace('_', '-')}")
        owners = [s for s, kind in SCHEMES.items() if name in getattr(dkcode, kind)().get_params()]
        raise ValueError(f"{flag} applies only to {', '.join(owners)}.")
    return model.set_params(verbose=int(options.verbose), **given)


def _read_atoms(path: str, n_atoms: int | None) -> np.ndarray:
    if places.exists(path) and not is_data(path):
        if hasattr(model := dkcode.load(path), "landmarks_"):
            raise ValueError(
                f"The atoms of {path} lie in a kernel's space, so --init cannot use them."
            )
        return model.components_
    store = dkcode.open_data(path)
    if store.shape[:1] != (n_atoms,):  # it may be the data, given by mistake
        raise ValueError(
            f"--init needs {n_atoms or 'K'} rows (-k), but {path} has shape {store.shape}."
        )
    return np.asarray(store)

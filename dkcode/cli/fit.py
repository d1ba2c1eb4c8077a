"""dkcode fit"""

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import dkcode
from dkcode.cli.info import describe_model
from dkcode.cli.job import refuse_existing, resources, show
from dkcode.data.stores import open_store
from dkcode.storage.atomic import require_file_destination

_SCHEMES: dict[str, Any] = {
    "kmeans": dkcode.KMeans,
    "pca": dkcode.PCA,
    "nmf": dkcode.NMF,
    "sparse": dkcode.SparseCoding,
    "dictionary": dkcode.DictionaryLearning,
    "kernel-kmeans": dkcode.KernelKMeans,
}
_OPTIONS = (
    *("solver", "init", "max_iter", "tol"),
    *("spherical", "whiten", "center", "atoms", "p", "radius", "alpha", "n_nonzero_coefs"),
    *("kernel", "gamma", "degree", "coef0", "n_landmarks"),
)


def run(options: Namespace) -> None:
    atoms = None if options.init is None else _read_atoms(options.init, options.k)
    if atoms is None and options.k is None:
        raise ValueError("Give -k, the number of clusters, components or atoms.")
    count = options.k if atoms is None or options.k is not None else len(atoms)
    model, output = estimator_for(options, count), checked_output(options)
    if atoms is not None:
        model.set_params(init=atoms)
    with resources(options):
        start = time.perf_counter()
        model.fit(options.data, sample_weight=options.weights)
        seconds = round(time.perf_counter() - start, 2)
        model.save(output)
    show({**describe_model(model), "seconds": seconds, "output": str(output)}, options.json)


def checked_output(options: Namespace) -> Path:
    """A bad destination must not come to light only after hours of fitting."""
    output = Path(options.output).expanduser().resolve()
    for source in filter(None, map(vars(options).get, ("data", "weights", "init"))):
        place = Path(source).expanduser().resolve()
        if output.is_relative_to(place) and not place.is_file():
            raise ValueError(f"The output {output} would overwrite part of the input {source}.")
    require_file_destination(output)
    refuse_existing(output, options.overwrite)
    return output


def estimator_for(options: Namespace, count: Any) -> Any:
    model = _SCHEMES[options.scheme](count, random_state=options.seed)
    known = model.get_params()
    given = {name: value for name in _OPTIONS if (value := vars(options).get(name)) is not None}
    for name in given.keys() - known:
        flag = {"center": "--no-center", "p": "-p"}.get(name, f"--{name.replace('_', '-')}")
        owners = [scheme for scheme, kind in _SCHEMES.items() if name in kind().get_params()]
        raise ValueError(f"{flag} applies only to {', '.join(owners)}.")
    return model.set_params(verbose=int(options.verbose), **given)


def _read_atoms(path: str, n_atoms: int | None) -> np.ndarray:
    if Path(path).expanduser().is_file():
        if hasattr(model := dkcode.load(path), "landmarks_"):
            raise ValueError(
                f"The atoms of {path} lie in a kernel's space, so --init cannot use them."
            )
        return model.components_
    store = open_store(path)
    if store.shape[:1] != (n_atoms,):  # it may be the data, given by mistake
        raise ValueError(
            f"--init needs {n_atoms or 'K'} rows (-k), but {path} has shape {store.shape}."
        )
    return np.asarray(store[...])

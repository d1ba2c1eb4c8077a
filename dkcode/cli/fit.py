"""dkcode fit"""

import time
from argparse import Namespace
from pathlib import Path

from dkcode.cli.info import describe_model
from dkcode.cli.job import refuse_existing, resources, show
from dkcode.estimators.kmeans import KMeans
from dkcode.estimators.pca import PCA
from dkcode.storage.atomic import require_file_destination


def run(options: Namespace) -> None:
    model = _estimator(options)
    # A bad destination must not come to light only after hours of fitting.
    output = Path(options.output).expanduser().resolve()
    for source in filter(None, (options.data, options.weights)):
        if output.is_relative_to(Path(source).expanduser().resolve()):
            raise ValueError(f"The output {output} would overwrite part of the input {source}.")
    require_file_destination(output)
    refuse_existing(output, options.overwrite)
    with resources(options):
        start = time.perf_counter()
        model.fit(options.data, sample_weight=options.weights)
        seconds = round(time.perf_counter() - start, 2)
        model.save(output)
    show({**describe_model(model), "seconds": seconds, "output": str(output)}, options.json)


def _estimator(options: Namespace) -> KMeans | PCA:
    for flag, scheme in (("spherical", "kmeans"), ("whiten", "pca"), ("no_center", "pca")):
        if getattr(options, flag) and options.scheme != scheme:
            raise ValueError(f"--{flag.replace('_', '-')} applies only to {scheme}.")
    model: KMeans | PCA
    if options.scheme == "kmeans":
        model = KMeans(options.k, spherical=options.spherical)
    else:
        model = PCA(options.k, whiten=options.whiten, center=not options.no_center)
    given = {name: getattr(options, name) for name in ("solver", "max_iter", "tol")}
    settings = {name: value for name, value in given.items() if value is not None}
    return model.set_params(random_state=options.seed, verbose=int(options.verbose), **settings)

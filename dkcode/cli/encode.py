"""dkcode encode"""

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from sklearn.base import is_clusterer

from dkcode.cli.job import resources, show
from dkcode.data.writing import write_zarr
from dkcode.estimators.loading import load


def run(options: Namespace) -> None:
    model = load(options.model)
    with resources(options):
        start = time.perf_counter()
        codes = write_zarr(
            codes_of(model, options.data), options.output, overwrite=options.overwrite
        )
    facts = {
        "shape": codes.shape,
        "type": str(codes.dtype),
        "seconds": round(time.perf_counter() - start, 2),
        "output": str(Path(options.output).expanduser().resolve()),
    }
    show(facts, options.json)


def codes_of(model: Any, data: str | Path) -> Any:
    return model.predict(data) if is_clusterer(model) else model.transform(data)

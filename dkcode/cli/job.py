"""What the commands share: where work runs, what it reads and writes, and how results print."""

import json
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask

import dkcode
from dkcode import facts, places
from dkcode.datasets.table import Table
from dkcode.estimators.access import note_ending, recipe_of
from dkcode.estimators.inputs import open_as_trained
from dkcode.runtime import format_size

READING = ("key", "columns", "sample_dims", "header", "decimal")


class Meter:
    """Measures a job from now on."""

    def __init__(self, client: Any) -> None:
        self._client, self._start = client, time.perf_counter()

    def facts(self, n_rows: int) -> dict[str, Any]:
        """`n_rows` counts a row once for each pass."""
        seconds = time.perf_counter() - self._start
        unit = 1 if sys.platform == "darwin" else 1024
        found = {
            "seconds": round(seconds, 2),
            "rows_per_second": round(n_rows / seconds),
            "peak_memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
        }
        if self._client:
            usage = self._client.run(resource.getrusage, resource.RUSAGE_SELF, on_error="ignore")
            peak = max((each.ru_maxrss for each in usage.values()), default=0)
            found["worker_peak_memory"] = peak * unit
        return found


@contextmanager
def resources(options: Namespace) -> Iterator[Meter]:
    """Apply --memory-limit and --cluster."""
    with ExitStack() as stack:
        if options.memory_limit is not None:
            stack.enter_context(dask.config.set({"dkcode.memory-limit": options.memory_limit}))
        if dask.config.get("dkcode.progress", None) is None and not sys.stderr.isatty():
            stack.enter_context(dask.config.set({"dkcode.progress": "log"}))
        yield Meter(options.cluster and stack.enter_context(dkcode.connect(options.cluster)))


def given(options: Namespace, *names: str) -> dict[str, Any]:
    """Those of these options that have a value."""
    return {name: value for name in names if (value := vars(options).get(name)) is not None}


def open_table(options: Namespace, model: Any = None) -> Table:
    """With a model, options that are not given are those of its training data."""
    if model is None:
        return dkcode.open_data(options.data, **given(options, *READING, "drop_missing", "scale"))
    reading = given(options, *READING)
    if "sample_dims" in reading:
        reading |= {"feature_dims": None, "n_axes": None}
    recipe = recipe_of(model)
    recipe = recipe._replace(reading=recipe.reading._replace(**reading))
    if options.drop_missing == "rows":
        recipe = recipe._replace(cleaning=recipe.cleaning._replace(skips_rows=True))
    return open_as_trained(model, options.data, recipe)


def _describe_table(table: Table) -> dict[str, Any]:
    stored = table.opened.source
    kind = "sparse " if stored.is_sparse else ""
    found: dict[str, Any] = {"data": table.shape, "data_type": f"{kind}{stored.array.dtype}"}
    if dropped := stored.shape[-1] - table.shape[-1]:
        found["columns_dropped"] = dropped
    names = table.feature_names or table.opened.reading.columns
    return found | ({"columns": names} if names else {})


def save_model(model: Any, table: Table, output: str, keep_rows: bool) -> None:
    note_ending(model, table)
    model.save(output, keep_rows=keep_rows)


def show(options: Namespace, table: Table | None, found: dict[str, Any], text: str = "") -> None:
    """Print facts after those of the data. Without --json, any `text` stands for them."""
    if table is not None:
        found = _describe_table(table) | found
    if "output" in found:
        found["output"] = places.shown(found["output"])
    if options.json:
        print(json.dumps(found))
    elif text:
        print(f"Read {table}\n{text}")
    else:
        sizes = {name: format_size(size) for name, size in found.items() if "memory" in name}
        print(facts.as_text(found | sizes))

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
from dkcode.estimators.access import describe_model, note_ending, recipe_of
from dkcode.estimators.inputs import open_as_trained
from dkcode.runtime import format_size

READING = ("key", "columns", "sample_dims", "header", "decimal")


class Meter:
    """Measures a job from now on."""

    def __init__(self, client: Any) -> None:
        self._client, self._start = client, time.perf_counter()

    def facts(self, n_rows: int) -> dict[str, Any]:
        """`n_rows` counts a row once for each pass."""
        seconds, unit = time.perf_counter() - self._start, 1 if sys.platform == "darwin" else 1024
        found = {
            "seconds": round(seconds, 2),
            "rows_per_second": round(n_rows / seconds),
            "peak_memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
        }
        if self._client:
            usage = self._client.run(resource.getrusage, resource.RUSAGE_SELF, on_error="ignore")
            found["worker_peak_memory"] = unit * max(
                (u.ru_maxrss for u in usage.values()), default=0
            )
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


def open_table(options: Namespace, model: Any = None) -> Table:
    """With a model, options that are not given are those of its training data."""
    given = {name: value for name in READING if (value := getattr(options, name)) is not None}
    if model is None:
        return dkcode.open_data(
            options.data, **given, drop_missing=options.drop_missing, scale=options.scale
        )
    if "sample_dims" in given:
        given |= {"feature_dims": None, "n_axes": None}
    recipe = recipe_of(model)
    recipe = recipe._replace(reading=recipe.reading._replace(**given))
    if options.drop_missing == "rows":
        recipe = recipe._replace(cleaning=recipe.cleaning._replace(skips_rows=True))
    return open_as_trained(model, options.data, recipe)


def describe_table(table: Table) -> dict[str, Any]:
    stored = table.opened.source
    found: dict[str, Any] = {
        "data": table.shape,
        "data_type": f"{'sparse ' * stored.is_sparse}{stored.array.dtype}",
    }
    if dropped := stored.shape[-1] - table.shape[-1]:
        found["columns_dropped"] = dropped
    names = table.feature_names or table.opened.reading.columns
    return found | ({"columns": names} if names else {})


def save_model(model: Any, table: Table, output: str, keep_rows: bool) -> None:
    note_ending(model, table)
    model.save(output, keep_rows=keep_rows)


def show_fit(model: Any, table: Table, found: dict[str, Any], options: Namespace) -> None:
    show(describe_table(table) | describe_model(model, options.keep_rows) | found, options.json)


def show(found: dict[str, Any], as_json: bool) -> None:
    found = found | {name: places.shown(found[name]) for name in found.keys() & {"output"}}
    sizes = {name: format_size(size) for name, size in found.items() if "memory" in name}
    print(json.dumps(found) if as_json else facts.as_text(found | sizes))

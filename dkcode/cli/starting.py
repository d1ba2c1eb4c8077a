"""dkcode fit --init: bring the first atoms and the data into the same columns and units."""

from argparse import Namespace
from typing import Any

import numpy as np

import dkcode
from dkcode import places
from dkcode.cli.job import open_table
from dkcode.datasets.cleaning import Cleaning
from dkcode.datasets.table import Table, open_matrix
from dkcode.estimators.columns import in_order_of
from dkcode.io.formats import Reading, is_data
from dkcode.io.formats.layout import listed, table_of
from dkcode.io.sources import in_memory


def model_to_start_from(options: Namespace) -> Any:
    """None unless --init names a model."""
    if (path := options.init) is None or not places.exists(path) or is_data(path):
        return None
    if hasattr(model := dkcode.load(path), "landmarks_"):
        raise ValueError(f"The atoms of {path} lie in a kernel's space, so --init cannot use them.")
    return model


def open_for_fit(model: Any, earlier: Any, options: Namespace) -> Table:
    """Open the data, and set the model's `init`. `earlier` is from `model_to_start_from`."""
    table = open_table(options, earlier)
    if earlier is not None:
        _require_same_cleaning(table, options)
        model.set_params(init=earlier.components_)
    elif options.init is not None:
        model.set_params(init=_atoms_in(options.init, options.k, table))
    return table


def _require_same_cleaning(table: Table, options: Namespace) -> None:
    scale, asked = table.cleaning.scale, options.scale
    if asked == "standard" and scale == "deviation" and table.opened.source.is_sparse:
        asked = scale  # sparse rows are never centred
    if asked not in (None, scale):
        was = f"with --scale {scale}" if scale else "without scaling"
        raise ValueError(
            f"--scale {asked} conflicts with --init: {options.init} was fitted {was}, and its "
            "atoms are in those units. Leave out one of the two."
        )
    if options.drop_missing == "columns":
        own = Cleaning.learnt(table.opened.source, "columns", None).kept
        needed = slice(None) if table.cleaning.kept is None else table.cleaning.kept
        if own is not None and not own[needed].all():
            raise ValueError(
                f"--drop-missing columns conflicts with --init: it would drop columns that "
                f"{options.init} has. Use --drop-missing rows, or leave out --init."
            )


def _atoms_in(path: str, n_atoms: int, table: Table) -> np.ndarray:
    """The file holds rows like the data's, with or without the columns that are dropped."""
    recipe, cleaning = table.recipe, table.cleaning
    opened = open_matrix(path, Reading(feature_dims=recipe.reading.feature_dims))
    if (shape := opened.source.shape)[0] != n_atoms:  # it may be the data, given by mistake
        raise ValueError(f"--init needs {n_atoms} rows (-k), but {path} has shape {shape}.")
    names, wanted = opened.layout.feature_names, table.feature_names
    if names and wanted:
        places_of = {name: place for place, name in enumerate(names)}
        if absent := [name for name in wanted if name not in places_of]:
            raise ValueError(f"--init {path} lacks the data's columns {listed(absent, 5)}.")
        rows = np.asarray(Table(opened))
        if names != wanted:  # equal lists may repeat a name
            rows = rows[:, [places_of[name] for name in wanted]]
        opened = table_of(in_memory(rows))
    width = opened.source.shape[1]
    if cleaning.kept is not None and width == table.shape[1]:
        recipe = Table(table.without_dropped()).recipe
        cleaning = cleaning._replace(kept=None)
    elif width == table.opened.source.shape[1]:
        wanted = table.layout.feature_names
    else:
        raise ValueError(f"--init {path} has {width:,} columns, and the data {table.shape[1]:,}.")
    try:
        opened = in_order_of(recipe, wanted, opened)
    except ValueError as error:
        raise ValueError(f"--init {path} does not have the columns of the data. {error}") from None
    return np.asarray(Table(opened, cleaning))

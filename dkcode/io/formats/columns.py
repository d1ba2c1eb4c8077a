"""The columns of a table: which to read, and the rows that a column of lists holds."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dkcode.io.formats.layout import MOST_LISTED, listed
from dkcode.io.sources.stored import BadRows

#: The length given for a list that is missing.
NO_LIST = -1


def choose_columns(
    table: str, names: Sequence[str], kinds: Sequence[str], wanted: list[Any] | None
) -> list[int]:
    """Return the places of the `wanted` columns, or of all.

    `kinds` says of each column whether it holds a "number", a "list" of them, or what else.
    """
    places = list(range(len(names))) if wanted is None else _places(table, names, wanted)
    if others := [f"{names[p]} ({kinds[p]})" for p in places if kinds[p] not in ("number", "list")]:
        advice = _advice(names, kinds, places)
        raise ValueError(f"{table} has columns that are not numbers: {listed(others)}. {advice}")
    if len(places) > 1 and any(kinds[place] == "list" for place in places):
        raise ValueError(
            f"{table} has a column of lists, which must be read alone. "
            f"{_advice(names, kinds, places)} It has {listed(names)}."
        )
    return places


def require_distinct(table: str, names: Sequence[str], chosen: Sequence[str]) -> None:
    counts = Counter(names)
    if repeated := [name for name in dict.fromkeys(chosen) if counts[name] > 1]:
        raise ValueError(
            f"{table} has several columns named {listed(repeated)}. Give each a name of its own."
        )


def rows_of_lists(
    values: np.ndarray, lengths: np.ndarray, width: int, name: str, first_row: int | None
) -> np.ndarray:
    """`values` are those of all the lists, end to end. A missing list becomes a row of NaN."""
    is_there = lengths != NO_LIST
    if len(odd := np.flatnonzero(is_there & (lengths != width))):
        row = "a row" if first_row is None else f"row {first_row + odd[0]}"
        raise BadRows(
            f"The lists in {name} are ragged: {row} has {lengths[odd[0]]} values, "
            f"and the first has {width}."
        )
    if is_there.all():
        return values.reshape(len(lengths), width)
    rows = np.full((len(lengths), width), np.nan, values.dtype)
    rows[is_there] = values.reshape(is_there.sum(), width)
    return rows


def _places(table: str, names: Sequence[str], wanted: list[Any]) -> list[int]:
    if not wanted:
        raise ValueError(f"columns is empty. {table} has {listed(names)}.")
    chosen, places = list(map(str, wanted)), {name: place for place, name in enumerate(names)}
    if unknown := [name for name in chosen if name not in places]:
        raise ValueError(f"{table} has no column {listed(unknown)}. It has {listed(names)}.")
    require_distinct(table, names, chosen)
    return [places[name] for name in chosen]


def _advice(names: Sequence[str], kinds: Sequence[str], places: Sequence[int]) -> str:
    """Name a choice that can be read as it stands: among those asked for, if there is one."""
    counts = Counter(names)
    for among in (places, range(len(names))):
        # Beside a column of lists, numbers are mostly ids and counts.
        for kind, most in (("list", 1), ("number", MOST_LISTED)):
            usable = [names[p] for p in among if kinds[p] == kind and counts[names[p]] == 1]
            if usable:
                few = usable[:most]
                has_commas = any("," in name for name in few)
                flag = "" if has_commas else f" (--columns {shlex.quote(','.join(few))})"
                rest = f" {len(usable):,} columns hold {kind}s." if len(usable) > most else ""
                return f"Choose the columns, as in columns={few}{flag}.{rest}"
    return "It has no column of numbers."

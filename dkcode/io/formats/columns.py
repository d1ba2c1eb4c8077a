"""Which columns of a table to read."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from dkcode.io.formats.layout import listed

_MOST_ADVISED = 12


def choose_columns(
    table: str, names: Sequence[str], kinds: Sequence[str], wanted: list[Any] | None
) -> list[int]:
    """Return the places of the `wanted` columns, or of all.

    `kinds` says of each column whether it holds a "number", a "list" of them, or what else.
    """
    places = list(range(len(names))) if wanted is None else _places(table, names, wanted)
    if others := [f"{names[p]} ({kinds[p]})" for p in places if kinds[p] not in ("number", "list")]:
        raise ValueError(
            f"{table} has columns that are not numbers: {listed(others)}. "
            + _advice(names, kinds, places)
        )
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
        for kind, most in (("list", 1), ("number", _MOST_ADVISED)):
            usable = [names[p] for p in among if kinds[p] == kind and counts[names[p]] == 1]
            if usable:
                few = usable[:most]
                has_commas = any("," in name for name in few)
                flag = "" if has_commas else f" (--columns {shlex.quote(','.join(few))})"
                rest = f" {len(usable):,} columns hold {kind}s." if len(usable) > most else ""
                return f"Choose the columns, as in columns={few}{flag}.{rest}"
    return "It has no column of numbers."

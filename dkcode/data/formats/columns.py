"""Which columns of a table to read."""

from typing import Any

from dkcode.data.formats.layout import listed


def choose_columns(place: str, kinds: dict[str, str], wanted: list[Any] | None) -> list[str]:
    """`kinds` says of each column whether it holds a "number", a "list" of them, or what else."""
    names = list(kinds) if wanted is None else [str(name) for name in wanted]
    if unknown := [name for name in names if name not in kinds]:
        raise ValueError(f"{place} has no column {listed(unknown)}. It has {listed(list(kinds))}.")
    usable = [name for name, kind in kinds.items() if kind in ("number", "list")]
    if others := [f"{name} ({kinds[name]})" for name in names if name not in usable]:
        remedy = "It has no column of numbers."
        if usable:
            few, more = usable[:3], len(usable) > 3
            remedy = (
                f"Choose the columns, as in columns={str(few)[:-1]}{', ...' * more}] "
                f"(--columns {','.join(few)}{',...' * more})."
            )
        raise ValueError(f"{place} has columns that are not numbers: {listed(others)}. {remedy}")
    if len(names) > 1 and (lists := [name for name in names if kinds[name] == "list"]):
        raise ValueError(
            f"A list column of {place} must be read alone, as in columns={lists[:1]} "
            f"(--columns {lists[0]}). It has {listed(list(kinds))}."
        )
    return names

"""The limit of what products of rows can tell about a small column beside a huge one."""

#: Products keep few digits of what has under this share of the squares.
UNRESOLVED = 1e-12


def drowned_columns(largest: int, n_lost: int, effect: str) -> str:
    """Return the words of a warning."""
    return (
        f"Column {largest} (counting from 0) is over a million times as large as {n_lost} of the "
        f"others, so {effect}. Drop it, or scale the columns, as with "
        'open_data(..., scale="standard").'
    )

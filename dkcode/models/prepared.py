"""Keep what is made from a model's atoms between calls: for a few rows it is most of the work."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

#: By the identity of an array: a copy of its values, and all that was made from that copy.
_made: dict[int, tuple[np.ndarray, dict[Hashable, Any]]] = {}


def prepared[Made](make: Callable[..., Made], atoms: np.ndarray, *options: Hashable) -> Made:
    """Return `make(atoms, *options)`. It is made anew if the user has written to the atoms."""
    values, made = _made.get(id(atoms), (None, {}))
    if values is None:
        weakref.finalize(atoms, _made.pop, id(atoms), None)
    if values is None or not np.array_equal(values, atoms):
        values, made = _made[id(atoms)] = atoms.copy(), {}
    if (key := (make, *options)) not in made:
        made[key] = make(values, *options)
    return made[key]

"""Anderson's acceleration: mix an iteration's last few steps so that the next should be least."""

import numpy as np

from dkcode.backends.cpu.compiled import helper

_STEP, _END = range(2)


@helper
def new_history(n_slots: int, width: int, depth: int) -> tuple:
    """A slot follows one iteration.

    It has the last `depth` changes of the step and of its end, followed by the last step and end
    themselves; the inner products of the former; a count of steps; and the last one's square.
    """
    changes, products = np.empty((n_slots, 2, depth + 1, width)), np.empty((n_slots, depth, depth))
    return changes, products, np.zeros(n_slots, np.intp), np.zeros(n_slots)


@helper
def forget(history: tuple, slot: int) -> None:
    history[2][slot] = 0


@helper
def _solve(system: np.ndarray, size: int) -> None:
    """Gaussian elimination of a positive definite matrix. Column `size` becomes the solution."""
    for i in range(size):
        system[i, i] = 1 / system[i, i]
        for j in range(i + 1, size):
            factor = system[i, j] * system[i, i]
            for k in range(j, size + 1):
                system[j, k] -= factor * system[i, k]
    for i in range(size - 1, -1, -1):
        system[i, size] *= system[i, i]
        for j in range(i):
            system[j, size] -= system[j, i] * system[i, size]


@helper
def mix(
    end: np.ndarray,
    step: np.ndarray,
    history: tuple,
    slot: int,
    system: np.ndarray,
    ridge: float,
    setback: float,
) -> None:
    """Change a step's `end` to the mix. `system` is scratch, of `depth` × (`depth` + 1)."""
    changes, products, counts, squares = history
    depth, width, count, square = len(system), len(step), counts[slot], 0.0
    for k in range(width):
        square += step[k] ** 2
    if count > 1 and not square <= setback * squares[slot]:
        # The last mix did harm. A plain step, from the point before it, never does.
        for k in range(width):
            end[k] = changes[slot, _END, depth, k]
        counts[slot] = 1
        return
    size, newest = min(count, depth) if square > 0 else 0, (count - 1) % depth
    for kind, vector in enumerate((step, end)):
        change, last = changes[slot, kind, newest], changes[slot, kind, depth]
        for k in range(width if count else 0):
            change[k] = vector[k] - last[k]
        for k in range(width):
            last[k] = vector[k]
    counts[slot], squares[slot] = count + 1 if square > 0 else 0, square
    for i in range(size):
        with_newest = with_step = 0.0
        for k in range(width):
            with_newest += changes[slot, _STEP, i, k] * changes[slot, _STEP, newest, k]
            with_step += changes[slot, _STEP, i, k] * step[k]
        products[slot, i, newest] = products[slot, newest, i] = with_newest
        system[i, size] = with_step
    for i in range(size):
        for j in range(i, size):
            system[i, j] = products[slot, i, j]
        system[i, i] += ridge * (square + system[i, i])
    _solve(system, size)
    for i in range(size):
        share = system[i, size]
        for k in range(width):
            end[k] -= share * changes[slot, _END, i, k]

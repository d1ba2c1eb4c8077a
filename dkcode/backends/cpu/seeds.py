"""The choices of greedy k-means++ among candidates that were drawn ahead."""

import numpy as np

from dkcode.backends.cpu.compiled import compiled


@compiled
def choose_seeds(
    candidates: np.ndarray,
    bars: np.ndarray,
    products: np.ndarray,
    places: np.ndarray,
    rows: tuple,
    group_size: int,
    most: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best of each group of candidates whose error is above their bar, and all errors.

    `rows` has the rows' squared lengths, weights and errors. A candidate's products with them are
    the row of `products` at its place.
    """
    lengths, weights, errors = rows[0], rows[1], rows[2].copy()
    chosen, n_chosen, n_seen, best, least = np.empty(most, np.intp), 0, 0, 0, np.inf
    for i in range(len(candidates)):
        if not errors[candidates[i]] > bars[i]:
            continue
        loss, length, own = 0.0, lengths[candidates[i]], products[places[i]]
        for row in range(len(errors)):
            distance = length + lengths[row] - 2 * own[row]
            loss += weights[row] * (distance if distance < errors[row] else errors[row])
        if not n_seen or loss < least:
            best, least = i, loss
        n_seen += 1
        if n_seen < group_size:
            continue
        length, own = lengths[candidates[best]], products[places[best]]
        for row in range(len(errors)):
            errors[row] = max(min(length + lengths[row] - 2 * own[row], errors[row]), 0.0)
        chosen[n_chosen], errors[candidates[best]] = candidates[best], 0
        n_chosen, n_seen = n_chosen + 1, 0
        if n_chosen == most:
            break
    return chosen[:n_chosen], errors

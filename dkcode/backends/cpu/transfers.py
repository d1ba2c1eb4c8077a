"""Move single rows between clusters while that lowers the loss (Hartigan, 1975).

A transfer counts the shift of both means, so it escapes many partitions at which Lloyd's algorithm
stops. Bounds spare most distances (Elkan, 2003). All is in float64.
"""

import numpy as np

from dkcode.backends.cpu.compiled import compiled, helper

# A cluster that a row would leave with less than this share of its weight keeps that row.
_LAST_ROW = 1e-9
_ROW_WORK, _DISTANCE_WORK = 32, 32  # beside that for each centre, and for each column


@helper
def _distance(rows: np.ndarray, row: int, centres: np.ndarray, k: int) -> float:
    total = 0.0
    for column in range(rows.shape[1]):
        total += (rows[row, column] - centres[k, column]) ** 2
    return np.sqrt(total)


@compiled
def transfer_rows(
    rows: np.ndarray, weights: np.ndarray, before: tuple, places: np.ndarray, limits: tuple
) -> tuple[tuple, float, int]:
    """Move the centres to `places`, match the rows, and transfer them until little is gained.

    A partition has the labels; each cluster's weight, sum, centre, and the way that this has come;
    and lower bounds on each row's distances, and an upper one for its own centre, both offset by
    those ways. Return the new one, the squares that it explains, and the multiply-adds spent.

    It ends at a sweep that gains under `least_gain`, or too little to reach `record` in `patience`
    more like it.
    """
    labels, counts, sums = before[0].copy(), before[1].copy(), before[2].copy()
    ways, lower, upper = before[4].copy(), before[5].copy(), before[6].copy()
    (least_gain, record, patience), (n_atoms, width) = limits, places.shape
    centres, last = places.copy(), before[3].copy()
    joining, lightest, explained, work = np.ones(n_atoms), weights.min(), 0.0, 0
    for sweep in range(1000):  # a guard, in case rounding cycles
        for k in range(n_atoms):
            ways[k] += _distance(centres, k, last, k)
            for column in range(width):
                last[k, column] = centres[k, column]
        for row in range(len(rows)):
            own, weight = max(labels[row], 0), weights[row]
            # The first sweep holds the centres still. Later, distances count by these factors.
            share, rest = (weight, counts[own] - weight) if sweep else (0.0, 1.0)
            if sweep and rest <= _LAST_ROW * counts[own]:
                continue
            leaving, bound, n_rivals = 1 + share / rest, upper[row] + ways[own], 0
            bar = leaving * bound * bound
            for k in range(n_atoms):
                gap = max(lower[row, k] - ways[k], 0.0)
                n_rivals += gap * gap * joining[k] < bar * (joining[k] + share)
            if not n_rivals:
                continue
            best, nearest = own, _distance(rows, row, centres, own)
            bar, lower[row, own] = leaving * nearest * nearest, nearest + ways[own]
            for k in range(n_atoms):
                gap, allowed = max(lower[row, k] - ways[k], 0.0), bar * (joining[k] + share)
                if k != own and gap * gap * joining[k] < allowed:
                    gap = _distance(rows, row, centres, k)
                    lower[row, k], work = gap + ways[k], work + width + _DISTANCE_WORK
                    if gap * gap * joining[k] < allowed:
                        best, nearest, bar = k, gap, gap * gap * joining[k] / (joining[k] + share)
            labels[row], upper[row], lower[row, best] = best, nearest - ways[best], np.inf
            work += width + _DISTANCE_WORK + 4 * n_atoms
            for k, sign in ((own, -1.0), (best, 1.0)):
                if best != own:
                    counts[k] += sign * weight
                    for column in range(width):
                        sums[k, column] += sign * weight * rows[row, column]
                    if sweep:
                        joining[k], inverse = counts[k], 1 / counts[k]
                        for column in range(width):
                            centres[k, column] = sums[k, column] * inverse
        work += len(rows) * (_ROW_WORK + 2 * n_atoms)
        earlier, explained = explained, 0.0
        for k in range(n_atoms):
            if counts[k] < _LAST_ROW * lightest:  # only rounding is left of it
                counts[k] = 0
            joining[k], inverse = counts[k], 1 / counts[k]
            for column in range(width):
                sums[k, column] *= counts[k] > 0
                centres[k, column] = sums[k, column] * inverse if counts[k] else centres[k, column]
                explained += sums[k, column] * centres[k, column]
        gain = explained - earlier
        if sweep and (gain <= least_gain or explained + patience * gain < record):
            break
    return (labels, counts, sums, last, ways, lower, upper), explained, work

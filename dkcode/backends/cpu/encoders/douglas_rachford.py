"""The arithmetic of Douglas-Rachford splitting, between two calls of a proximal map.

Each row has a point t and a stiffness s. Its code z is the proximal map of t with step 1 / s, and
so s(t − z) is a subgradient of the penalty at z. The code is the best if its *imbalance*
c − zG − s(t − z) is zero. A step moves t by the imbalance times (G + sI)⁻¹. G has a trace of
about one, so that no square overflows.
"""

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.compiled import compiled, helper
from dkcode.backends.cpu.encoders.anderson import forget, mix, new_history
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.powers import exp2, log2
from dkcode.backends.cpu.products import LANES, Correlator
from dkcode.backends.cpu.simd import GROUP_ROWS, multiply_panel, pack_panels


class Splitting:
    """G's eigenvalues above rounding and their vectors, as columns, laid out for the steps."""

    def __init__(self, values: np.ndarray, vectors: np.ndarray) -> None:
        self._to_basis, self._from_basis = Correlator(vectors.T, False), Correlator(vectors, False)
        self._values = values
        self.step_work = tuning.splitting_step_work(*vectors.shape)
        limits = (
            tuning.first_stiffness(len(values)),
            tuning.LEAST_STIFFNESS,
            tuning.STIFFNESS_MOST_FACTOR,
        )
        mixing = tuning.SPLITTING_RELAXATION, tuning.ANDERSON_RIDGE, tuning.ANDERSON_SETBACK
        #: What `step_group` takes.
        self.rule = values, pack_panels(vectors.T), pack_panels(vectors), limits, mixing

    def separate(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return c's coordinates in the basis, and the rest that nearly dependent atoms leave."""
        inside = self._to_basis(correlations)[0]
        outside = correlations - self._from_basis(inside)[0]
        # Twice, as a tiny stiffness would magnify the rounding.
        return inside, outside - self._from_basis(self._to_basis(outside)[0])[0]

    def least_squares(self, inside: np.ndarray) -> np.ndarray:
        return self._from_basis(inside / self._values)[0]


class Steps:
    """Takes the steps of some rows, and remembers the last few of each."""

    def __init__(self, splitting: Splitting, correlations: np.ndarray) -> None:
        self._splitting, self._targets = splitting, splitting.separate(correlations)
        self._memory = _new_memory(*correlations.shape, tuning.ANDERSON_DEPTH)
        self.stiffness = self._memory[0]

    def __call__(self, rows: np.ndarray, points: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the next points of the rows with these numbers. They start from zeros."""
        out, work = (points.copy(), self._memory), len(rows) * self._splitting.step_work
        given = rows, codes, self._targets, self._splitting.rule, tuning.ANDERSON_DEPTH
        return _step(len(rows), work, out, *given)[0]


def are_balanced(
    correlations: np.ndarray,
    fitted: np.ndarray,
    points: np.ndarray,
    codes: np.ndarray,
    stiffness: np.ndarray,
) -> np.ndarray:
    """`fitted` is zG."""
    out, work = np.empty(len(codes), bool), tuning.ENTRY_WORK * codes.size
    given = correlations, fitted, points, codes, stiffness, tuning.SETTLED_IMBALANCE
    return _are_balanced(len(codes), work, out, *given)


@helper
def new_memory(n_rows: int, n_atoms: int, depth: int) -> tuple:
    """For each row: its stiffness, its steps so far, an earlier point and code, and its history."""
    earlier, history = np.empty((n_rows, 2, n_atoms)), new_history(n_rows, n_atoms, depth)
    return np.empty(n_rows), np.zeros(n_rows, np.intp), earlier, history


@helper
def is_balanced(
    target: np.ndarray,
    fitted: np.ndarray,
    point: np.ndarray,
    code: np.ndarray,
    stiffness: float,
    tolerance: float,
) -> bool:
    """NaN counts as balanced, since no step would mend it."""
    square = terms = 0.0
    for k in range(len(code)):
        square += (target[k] - fitted[k] - stiffness * (point[k] - code[k])) ** 2
        terms += target[k] ** 2 + fitted[k] ** 2 + 1e-6 * code[k] ** 2  # for a row of zeros
    return not square > tolerance**2 * terms


@helper
def new_scratch(n_atoms: int, rank: int, depth: int) -> tuple:
    padded = -(-n_atoms // LANES) * LANES
    group, scaled = np.zeros((GROUP_ROWS, n_atoms)), np.zeros((GROUP_ROWS, rank))
    product, zeros = np.zeros((GROUP_ROWS, padded)), np.zeros(padded)
    return group, scaled, product, zeros, np.zeros(n_atoms), np.zeros((depth, depth + 1))


@helper
def multiply_group(group: np.ndarray, panels: np.ndarray, scratch: tuple) -> np.ndarray:
    product, zeros = scratch[2:4]
    for column in range(0, len(panels) * LANES, LANES):
        multiply_panel(group, 0, panels, zeros, column, product)
    return product


@helper
def _review(point: np.ndarray, code: np.ndarray, memory: tuple, slot: int, limits: tuple) -> None:
    """Take the stiffness half way, in logarithms, to the penalty's curvature along the last step.

    That happens ever more seldom, as the steps converge at any fixed stiffness. It stays a power
    of two, so that many rows share it.
    """
    (stiffness, counts, earlier, history), (first, least, most_factor) = memory, limits
    count = counts[slot]
    if count == 0:
        stiffness[slot] = first
    elif count & (count - 1) == 0:
        offset_square = code_square = 0.0
        for k in range(len(code)):
            move = code[k] - earlier[slot, 1, k]
            offset_square += (point[k] - earlier[slot, 0, k] - move) ** 2
            code_square += move**2
        most = log2(most_factor)
        power = min(max((log2(offset_square) - log2(code_square)) / 4, -most), most)
        factor = exp2(np.rint(max(power, log2(least / stiffness[slot]))))
        if factor != 1:
            stiffness[slot] *= factor
            for k in range(len(code)):
                point[k] = code[k] + (point[k] - code[k]) / factor
            forget(history, slot)
    if count & (count + 1) == 0:
        for k in range(len(code)):
            earlier[slot, 0, k], earlier[slot, 1, k] = point[k], code[k]


@helper
def step_group(
    points: np.ndarray,
    codes: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    targets: tuple,
    memory: tuple,
    rule: tuple,
    scratch: tuple,
) -> None:
    """Move the points of at most a group of `rows`, which have these `slots` of the memory."""
    values, to_basis, from_basis, limits, (relaxation, ridge, setback) = rule
    (inside, outside), (stiffness, counts, _, history) = targets, memory
    group, scaled, _, _, step, system = scratch
    # The step leads from z to (c + s(2z − t))(G + sI)⁻¹, which is found in G's basis.
    for i in range(len(rows)):
        _review(points[i], codes[i], memory, slots[i], limits)
        for k in range(len(step)):
            group[i, k] = 2 * codes[i, k] - points[i, k]
    product = multiply_group(group, to_basis, scratch)
    for i in range(len(rows)):
        row, own = rows[i], stiffness[slots[i]]
        for k in range(len(values)):
            scaled[i, k] = (inside[row, k] - values[k] * product[i, k]) / (values[k] + own)
    product = multiply_group(scaled, from_basis, scratch)
    for i in range(len(rows)):
        row, slot = rows[i], slots[i]
        give, reach = 1 / stiffness[slot], relaxation if counts[slot] else 1.0
        for k in range(len(step)):
            step[k] = reach * (codes[i, k] - points[i, k] + product[i, k] + give * outside[row, k])
        for k in range(len(step)):
            points[i, k] += step[k]
        if counts[slot]:
            mix(points[i], step, history, slot, system, ridge, setback)
        else:
            forget(history, slot)
        counts[slot] += 1


@compiled
def _new_memory(n_rows: int, n_atoms: int, depth: int) -> tuple:
    return new_memory(n_rows, n_atoms, depth)


@in_parts(GROUP_ROWS)
def _step(
    first: int,
    stop: int,
    out: tuple,
    rows: np.ndarray,
    codes: np.ndarray,
    targets: tuple,
    rule: tuple,
    depth: int,
) -> None:
    points, memory = out
    scratch = new_scratch(points.shape[1], len(rule[0]), depth)
    for start in range(max(first, 0), stop, GROUP_ROWS):
        own = rows[start : min(start + GROUP_ROWS, stop)]
        step_group(points[start:], codes[start:], own, own, targets, memory, rule, scratch)


@in_parts()
def _are_balanced(
    first: int,
    stop: int,
    out: np.ndarray,
    correlations: np.ndarray,
    fitted: np.ndarray,
    points: np.ndarray,
    codes: np.ndarray,
    stiffness: np.ndarray,
    tolerance: float,
) -> None:
    for i in range(max(first, 0), stop):
        out[i] = is_balanced(
            correlations[i], fitted[i], points[i], codes[i], stiffness[i], tolerance
        )

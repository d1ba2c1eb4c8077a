"""The arithmetic of Douglas-Rachford splitting, between two calls of a proximal map.

Each row has a point t and a stiffness ρ. Its code z is the proximal map of t with step 1 / ρ, and
so ρ(t − z) is a subgradient of the penalty at z. The code is the best if its *imbalance*
c − zG − ρ(t − z) is zero. A step moves t by the imbalance times (G + ρI)⁻¹, and Anderson's method
then takes the mix of the last few steps that should leave the least.
"""

from typing import NamedTuple

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.compiled import helper
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.products import LANES, Correlator
from dkcode.backends.cpu.simd import GROUP_ROWS, multiply_panel, pack_panels

# What is noted of each row: the steps since its memory was cleared, and the last one's square.
_N_STEPS, _LAST_SQUARE = range(2)


class Balance(NamedTuple):
    """How far some codes are from the best."""

    residuals: np.ndarray  # c − zG
    #: For each row: the imbalance's square, as a share of that of its terms; (c − zG)·z; and c·z.
    shares: np.ndarray
    pulls: np.ndarray
    gains: np.ndarray


def balance(
    correlations: np.ndarray,
    fitted: np.ndarray,
    points: np.ndarray,
    codes: np.ndarray,
    stiffness: np.ndarray,
) -> Balance:
    """`fitted` is zG, for a G of trace about one."""
    out = np.empty(codes.shape), *np.empty((3, len(codes)))
    work = tuning.ENTRY_WORK * codes.size
    return Balance(*_balance(len(codes), work, out, correlations, fitted, points, codes, stiffness))


@in_parts()
def _balance(
    first: int,
    stop: int,
    out: tuple,
    correlations: np.ndarray,
    fitted: np.ndarray,
    points: np.ndarray,
    codes: np.ndarray,
    stiffness: np.ndarray,
) -> None:
    residuals, shares, pulls, gains = out
    for row in range(max(first, 0), stop):
        square = terms = pull = gain = 0.0
        rho = stiffness[row]
        for k in range(codes.shape[1]):
            target, fit, code = correlations[row, k], fitted[row, k], codes[row, k]
            residuals[row, k] = target - fit
            square += (target - fit - rho * (points[row, k] - code)) ** 2
            terms += target**2 + fit**2 + 1e-6 * code**2  # the last is for a row of zeros
            pull += (target - fit) * code
            gain += target * code
        shares[row], pulls[row], gains[row] = square / terms, pull, gain


class Stepper:
    """Takes the steps of some rows, and remembers the last few of each."""

    def __init__(self, values: np.ndarray, vectors: np.ndarray, correlations: np.ndarray) -> None:
        """G has these eigenvalues above rounding, with these columns as their vectors."""
        depth, (n_rows, n_atoms) = tuning.ANDERSON_DEPTH, correlations.shape
        self._spectrum = values, pack_panels(vectors.T), pack_panels(vectors)
        to_basis, from_basis = Correlator(vectors.T, False), Correlator(vectors, False)
        # Nearly dependent atoms leave a little of c outside the basis. Twice, as ρ may be tiny.
        inside = to_basis(correlations)[0]
        outside = correlations - from_basis(inside)[0]
        self._correlations = inside, outside - from_basis(to_basis(outside)[0])[0]
        # Differences of steps and of their ends, each followed by the last one itself.
        self._memory = (
            np.empty((n_rows, 2, depth + 1, n_atoms)),
            np.empty((n_rows, depth, depth)),
            np.zeros((n_rows, 2)),
        )
        self._row_work = tuning.splitting_step_work(n_atoms, len(values))

    def step(
        self,
        rows: np.ndarray,
        points: np.ndarray,
        codes: np.ndarray,
        stiffness: np.ndarray,
        relaxation: float,
    ) -> np.ndarray:
        """Return the next points of the `rows` with these numbers."""
        out = np.empty(points.shape), *self._memory
        numbers = relaxation, tuning.ANDERSON_RIDGE, tuning.ANDERSON_SETBACK
        given = rows, points, codes, stiffness, self._correlations, self._spectrum, numbers
        return _step(len(rows), len(rows) * self._row_work, out, *given)[0]

    def forget(self, rows: np.ndarray) -> None:
        self._memory[2][rows] = 0


@helper
def _multiply(group: np.ndarray, panels: np.ndarray, zeros: np.ndarray, out: np.ndarray) -> None:
    for column in range(0, len(panels) * LANES, LANES):
        multiply_panel(group, 0, panels, zeros, column, out)


@helper
def _solve(system: np.ndarray, size: int) -> None:
    """Gauss-Jordan, for a positive definite matrix. The last column becomes the solution."""
    for i in range(size):
        inverse = 1 / system[i, i]
        for k in range(i, size + 1):
            system[i, k] *= inverse
        for j in range(size):
            factor = system[j, i] if j != i else 0.0
            for k in range(i, size + 1):
                system[j, k] -= factor * system[i, k]


@helper
def _mix(
    end: np.ndarray,
    step: np.ndarray,
    history: np.ndarray,
    products: np.ndarray,
    notes: np.ndarray,
    system: np.ndarray,
    ridge: float,
    setback: float,
) -> None:
    """Given one row's `step` and its `end`, change the latter to Anderson's mix."""
    depth, n_atoms, n_steps, square = len(products), len(step), int(notes[_N_STEPS]), 0.0
    for k in range(n_atoms):
        square += step[k] ** 2
    if n_steps > 1 and not square <= setback * notes[_LAST_SQUARE]:
        # The last mix did harm. A plain step, from the point before it, never does.
        for k in range(n_atoms):
            end[k] = history[1, depth, k]
        notes[_N_STEPS] = 1
        return
    size, newest = min(n_steps, depth), (n_steps - 1) % depth
    for k in range(n_atoms if n_steps else 0):
        history[0, newest, k] = step[k] - history[0, depth, k]
    for k in range(n_atoms if n_steps else 0):
        history[1, newest, k] = end[k] - history[1, depth, k]
    for k in range(n_atoms):
        history[0, depth, k], history[1, depth, k] = step[k], end[k]
    notes[_N_STEPS], notes[_LAST_SQUARE] = n_steps + 1, square
    for i in range(size if square > 0 else 0):
        with_newest = with_step = 0.0
        for k in range(n_atoms):
            with_newest += history[0, i, k] * history[0, newest, k]
            with_step += history[0, i, k] * step[k]
        products[i, newest] = products[newest, i] = with_newest
        system[i, size] = with_step / square
    for i in range(size):
        for j in range(size):
            system[i, j] = products[i, j] / square
        system[i, i] += ridge * (1 + system[i, i])
    _solve(system, size)
    for i in range(size if square > 0 else 0):
        share = system[i, size]
        for k in range(n_atoms):
            end[k] -= share * history[1, i, k]


@in_parts(GROUP_ROWS)
def _step(
    first: int,
    stop: int,
    out: tuple,
    rows: np.ndarray,
    points: np.ndarray,
    codes: np.ndarray,
    stiffness: np.ndarray,
    correlations: tuple,
    spectrum: tuple,
    numbers: tuple,
) -> None:
    (ends, history, products, notes), (values, to_basis, from_basis) = out, spectrum
    (relaxation, ridge, setback), n_atoms, depth = numbers, points.shape[1], products.shape[1]
    group, scaled = np.zeros((GROUP_ROWS, n_atoms)), np.zeros((GROUP_ROWS, len(values)))
    zeros = np.zeros(len(from_basis) * LANES)
    product, step = np.empty((GROUP_ROWS, len(zeros))), np.empty(n_atoms)
    system, (inside, outside) = np.empty((depth, depth + 1)), correlations
    for start in range(max(first, 0), stop, GROUP_ROWS):
        size = min(GROUP_ROWS, stop - start)
        # The step leads from z to (c + ρ(2z − t))(G + ρI)⁻¹, which is found in G's basis.
        for i in range(size):
            for k in range(n_atoms):
                group[i, k] = 2 * codes[start + i, k] - points[start + i, k]
        _multiply(group, to_basis, zeros, product)
        for i in range(size):
            row, rho = rows[start + i], stiffness[start + i]
            for k in range(len(values)):
                scaled[i, k] = (inside[row, k] - values[k] * product[i, k]) / (values[k] + rho)
        _multiply(scaled, from_basis, zeros, product)
        for i in range(size):
            at = start + i
            end, row, give = ends[at], rows[at], 1 / stiffness[at]
            for k in range(n_atoms):
                move = product[i, k] + give * outside[row, k]
                step[k] = relaxation * (codes[at, k] - points[at, k] + move)
            for k in range(n_atoms):
                end[k] = points[at, k] + step[k]
            _mix(end, step, history[row], products[row], notes[row], system, ridge, setback)

"""Made-up rows that stand for rows that are gone, so that new atoms can encode them again.

Of the old rows only the atoms T and the sums YᵀY of their codes are left. Codes from the codebook
that have those sums, times T, give rows that ask the same of any new atoms as the old rows would.
"""

import numpy as np

from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.moments import Moments
from dkcode.maths.operators import OperatorClass
from dkcode.maths.statistics import Anchor, Points
from dkcode.matrices import squared_lengths

# With fewer stand-ins, new atoms fit them better than they would fit the old rows.
_ROWS_AN_ATOM, _LEAST_ROWS = 32, 1024
# They are dense, so of wide ones there are only enough to have the moments.
_MOST_NUMBERS, _LEAST_ROWS_AN_ATOM = 2**20, 4
_MATCHING_ROUNDS = 30
# Under a penalty, a round cuts this share of the usual coefficient from every coefficient.
_CUT = 0.15
_UNSHRINKING_ROUNDS = 3
# Sums do not tell how much of the loss a bound caused. Where every code meets it, about this share.
_OVERSHOOT = 0.75
# A code is at the bound if it may not grow by this share.
_NUDGE = 0.05
_ROUNDING = 1e-6


def stand_ins(
    anchor: Anchor, codebook: Codebook, operators: OperatorClass, rng: np.random.Generator
) -> Points:
    """Return rows of equal weight, and the part of the anchor's loss that they lack."""
    atoms = anchor.atoms.astype(np.float64)
    gram, (n_atoms, width) = atoms @ atoms.T, atoms.shape
    affordable = max(_MOST_NUMBERS // width, _LEAST_ROWS_AN_ATOM * n_atoms)
    n_rows = min(max(_ROWS_AN_ATOM * n_atoms, _LEAST_ROWS), affordable)
    mixes = codes = _codes_like(anchor, codebook, n_rows, rng)
    # Rows reach beyond codes that a penalty cut short, or a bound on both codes and atoms.
    if codebook.is_penalised:
        mixes = _encoding_to(codes, codes, codebook, gram)
    elif (squared_lengths(operators.project(2 * atoms) - atoms) < _ROUNDING).any():
        mixes = codes + _overshoot(codes, codebook, gram, anchor.loss / anchor.weight)
    rows = (mixes @ atoms).astype(anchor.atoms.dtype, copy=False)
    weights = np.full(n_rows, anchor.weight / n_rows)
    # The rest of the old loss is noise, which no new atoms are likely to fit.
    own = codebook.summarise(rows, weights, anchor.atoms, 1)
    penalty = anchor.penalty - own.penalty
    noise = max(anchor.loss - own.loss - 2 * penalty, 0)
    return Points(rows, weights, noise + 2 * penalty, penalty)


def with_same_moments(rows: np.ndarray, weights: np.ndarray, n_directions: int) -> Points:
    """Return points with the rows' mean, and their variance along its largest directions."""
    moments = Moments.of(rows, weights, None)
    values, vectors = np.linalg.eigh(moments.scatter / moments.weight)
    values, vectors = np.maximum(values, 0), vectors[:, -n_directions:]
    arms = (vectors * np.sqrt(values[-n_directions:] * vectors.shape[1])).T
    points = moments.mean + np.vstack([arms, -arms])
    each = np.full(len(points), moments.weight / len(points))
    return Points(points, each, moments.weight * values[:-n_directions].sum())


def _overshoot(codes: np.ndarray, codebook: Codebook, gram: np.ndarray, loss: float) -> np.ndarray:
    """Return how far rows of this mean loss lay beyond those codes that are at a bound."""
    longer = (1 + _NUDGE) * codes
    cut = squared_lengths(longer - codebook.encoder(np.eye(len(gram)))(longer))
    is_at_bound = cut > _ROUNDING * squared_lengths(codes)
    if not is_at_bound.any():
        return np.zeros(codes.shape)
    beyond = _encoding_to(codes, 2 * codes, codebook, gram) - codes
    beyond[~is_at_bound] = 0
    found = np.vdot(beyond @ gram, beyond) / len(codes)
    return beyond * np.sqrt(_OVERSHOOT * is_at_bound.mean() * loss / (found or np.inf))


def _encoding_to(
    codes: np.ndarray, mixes: np.ndarray, codebook: Codebook, gram: np.ndarray
) -> np.ndarray:
    """Move the mixes until they are encoded to about these codes."""
    encode = codebook.encoder(gram)
    for _ in range(_UNSHRINKING_ROUNDS):
        mixes = mixes + (codes - encode(mixes @ gram)) * (codes != 0)
    return mixes


def _codes_like(
    anchor: Anchor, codebook: Codebook, n_rows: int, rng: np.random.Generator
) -> np.ndarray:
    """Return codes with the anchor's mean YᵀY and penalty.

    Random codes are given those moments and moved into the codebook, in turn.
    """
    n_atoms = len(anchor.atoms)
    sizes = np.sqrt(anchor.code_gram.diagonal() / anchor.weight)
    units = np.where(sizes > 0, sizes, 1)
    values, vectors = np.linalg.eigh(anchor.code_gram / anchor.weight / np.outer(units, units))
    root = vectors * np.sqrt(np.maximum(values, 0))
    frame = rng.normal(size=(n_rows, n_atoms))
    # The main direction is mostly the codes' mean, from which they do not stray to zero.
    frame[:, -1] = np.sign(frame[:, -1])
    nearest = codebook.encoder(np.eye(n_atoms))
    codes = (frame @ root.T) * sizes
    is_better = squared_lengths(codes + nearest(-codes)) < squared_lengths(codes - nearest(codes))
    codes[is_better] *= -1
    magnified, may_use = 1.0, np.ones(codes.shape, bool)
    priorities = _priorities(root @ root.T, sizes, n_rows, rng)
    if anchor.penalty and anchor.code_gram.trace():
        # Encoding magnified codes cuts less from them.
        magnified = anchor.penalty / (_CUT * anchor.code_gram.trace())
        # So many equal coefficients would have both the penalty and the squares.
        total = anchor.penalty / (codebook.penalty(np.eye(n_atoms)).mean() or np.inf)
        count = (total / anchor.weight) * (total / anchor.code_gram.trace()) or n_atoms
        may_use = np.argsort(np.argsort(-priorities)) < count + rng.random((n_rows, 1))
    if not codebook.is_exact:
        may_use = nearest(priorities) != 0
    for _ in range(_MATCHING_ROUNDS):
        frame = _orthonormal((codes / units + 1e-3 * frame) @ root)
        matched = (frame @ root.T) * sizes
        codes = nearest(magnified * matched * may_use) / magnified
        if anchor.penalty and codebook.penalty(matched).mean() <= anchor.penalty / anchor.weight:
            break
    found = np.sqrt(np.square(codes).mean(axis=0))
    return codes * (sizes / np.where(found > 0, found, 1))


def _priorities(
    correlations: np.ndarray, sizes: np.ndarray, n_rows: int, rng: np.random.Generator
) -> np.ndarray:
    """Rank the atoms for each code: a random one first, and then mostly those used along with it.

    Left to themselves, sparse codes would gather on a few sets of atoms and forget the others.
    """
    chances = np.sqrt(sizes) if sizes.any() else np.ones(len(sizes))
    leaders = rng.choice(len(sizes), n_rows, p=chances / chances.sum())
    priorities = np.abs(correlations[leaders]) / rng.exponential(size=(n_rows, len(sizes)))
    priorities[np.arange(n_rows), leaders] = 2 * priorities.max(axis=1)
    return priorities


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """The nearest uncorrelated columns of mean square one."""
    values, vectors = np.linalg.eigh(columns.T @ columns / len(columns))
    is_real = values > 1e-14 * values[-1]
    return columns @ (vectors[:, is_real] / np.sqrt(values[is_real]) @ vectors[:, is_real].T)

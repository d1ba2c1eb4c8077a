"""Made-up rows that stand in for those of earlier fits, so that new atoms can encode them.

Of the old rows only the atoms T and the sums YᵀY of their codes are left. Codes from the codebook
that have those sums, times T, give rows that pull on new atoms much as the old rows would.
"""

import numpy as np

from dkcode import tuning
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.moments import Moments
from dkcode.maths.operators import OperatorClass
from dkcode.maths.statistics import Anchor, Points
from dkcode.matrices import squared_lengths

# A code is at a bound if the codebook does not let it grow by this share.
_TRIAL_GROWTH = 0.05
_ROUNDING = 1e-6


def stand_ins(
    anchor: Anchor, codebook: Codebook, operators: OperatorClass, rng: np.random.Generator
) -> Points:
    """Return rows of equal weight, and the part of the anchor's loss that they lack."""
    atoms = anchor.atoms.astype(np.float64)
    gram, (n_atoms, width) = atoms @ atoms.T, atoms.shape
    n_rows = tuning.stand_in_rows(n_atoms, width)
    mixes = codes = _codes_like(anchor, codebook, n_rows, rng)
    # A row lies beyond its yT if a penalty shrank y, or if both y and T are bounded.
    if codebook.is_penalised:
        mixes = _unshrunk(codes, codes, codebook, gram)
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
    offsets = (vectors * np.sqrt(values[-n_directions:] * vectors.shape[1])).T
    points = moments.mean + np.vstack([offsets, -offsets])
    each = np.full(len(points), moments.weight / len(points))
    return Points(points, each, moments.weight * values[:-n_directions].sum())


def _overshoot(codes: np.ndarray, codebook: Codebook, gram: np.ndarray, loss: float) -> np.ndarray:
    """Return how far rows of this mean loss lay beyond those codes that are at a bound."""
    longer = (1 + _TRIAL_GROWTH) * codes
    cut = squared_lengths(longer - codebook.encoder(np.eye(len(gram)))(longer))
    is_at_bound = cut > _ROUNDING * squared_lengths(codes)
    if not is_at_bound.any():
        return np.zeros(codes.shape)
    beyond = _unshrunk(codes, 2 * codes, codebook, gram) - codes
    beyond[~is_at_bound] = 0
    found = np.vdot(beyond @ gram, beyond) / len(codes)
    wanted = tuning.STAND_IN_OVERSHOOT * is_at_bound.mean() * loss
    return beyond * np.sqrt(wanted / (found or np.inf))


def _unshrunk(
    codes: np.ndarray, mixes: np.ndarray, codebook: Codebook, gram: np.ndarray
) -> np.ndarray:
    """Adjust coefficients, from `mixes` on, until the rows they give have about these codes."""
    encode = codebook.encoder(gram)
    for _ in range(tuning.STAND_IN_UNSHRINKING_ROUNDS):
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
    white = rng.normal(size=(n_rows, n_atoms))
    # The main direction is mostly the codes' mean, so along it all codes get the same size.
    white[:, -1] = np.sign(white[:, -1])
    nearest = codebook.encoder(np.eye(n_atoms))
    codes = (white @ root.T) * sizes
    is_better = squared_lengths(codes + nearest(-codes)) < squared_lengths(codes - nearest(codes))
    codes[is_better] *= -1
    magnified, may_use = 1.0, np.ones(codes.shape, bool)
    priorities = _priorities(root @ root.T, sizes, n_rows, rng)
    if anchor.penalty and anchor.code_gram.trace():
        # The penalty shrinks by a fixed amount, which is a smaller share of magnified codes.
        magnified = anchor.penalty / (tuning.STAND_IN_SHRINKAGE * anchor.code_gram.trace())
        # Codes of `count` equal non-zeros would have both the old penalty and the old squares.
        total = anchor.penalty / (codebook.penalty(np.eye(n_atoms)).mean() or np.inf)
        count = (total / anchor.weight) * (total / anchor.code_gram.trace()) or n_atoms
        may_use = np.argsort(np.argsort(-priorities)) < count + rng.random((n_rows, 1))
    if not codebook.is_exact:
        may_use = nearest(priorities) != 0
    for _ in range(tuning.STAND_IN_MATCHING_ROUNDS):
        # A trace of the last round keeps the rank full.
        white = _orthonormal((codes / units + 1e-3 * white) @ root)
        matched = (white @ root.T) * sizes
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
    firsts = rng.choice(len(sizes), n_rows, p=chances / chances.sum())
    priorities = np.abs(correlations[firsts]) / rng.exponential(size=(n_rows, len(sizes)))
    priorities[np.arange(n_rows), firsts] = 2 * priorities.max(axis=1)
    return priorities


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """The nearest uncorrelated columns of mean square one."""
    values, vectors = np.linalg.eigh(columns.T @ columns / len(columns))
    is_real = values > 1e-14 * values[-1]
    return columns @ (vectors[:, is_real] / np.sqrt(values[is_real]) @ vectors[:, is_real].T)

"""Points that stand in for the rows of earlier fits, and show none of them.

For k-means they are the means of small groups. Otherwise only the atoms T and the sums YᵀY are
left: codes that have those sums, times T, give rows that pull on new atoms as the old rows would.
"""

import numpy as np
from numpy.random import Generator
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.backends.cpu import nearest
from dkcode.backends.cpu.products import transposed_product
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.kernels import membership
from dkcode.maths.moments import Moments, centred
from dkcode.maths.operators import OperatorClass
from dkcode.maths.statistics import Anchor, Points
from dkcode.matrices import Rows, for_entries, squared_lengths

# A code is at a bound if the codebook does not let it grow by this share.
_TRIAL_GROWTH = 0.05
_ROUNDING = 1e-6


def stand_ins(
    anchor: Anchor, codebook: Codebook, operators: OperatorClass, rng: Generator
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
    moments = Moments.of(centred(rows, weights), None)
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


def _codes_like(anchor: Anchor, codebook: Codebook, n_rows: int, rng: Generator) -> np.ndarray:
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
    correlations: np.ndarray, sizes: np.ndarray, n_rows: int, rng: Generator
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


def small_groups(
    rows: Rows, weights: np.ndarray, clusters: np.ndarray, is_row: np.ndarray
) -> np.ndarray:
    """Cut each cluster into groups, and return each row's group, numbered from 0 without gaps.

    `is_row` is False for earlier means, which may form groups of their own.
    """
    rng = np.random.default_rng(0)
    groups = _renumbered(clusters)
    # A mean of equal rows would reveal them, so each counts with the weight of them all.
    hashes = _along(rows, rng.normal(size=(1, rows.shape[1])), np.zeros_like(groups))
    twins = _renumbered(hashes)
    weight_of_equals = np.bincount(twins, np.where(is_row, weights, 0))[twins]
    for _ in range(tuning.GROUP_HALVINGS):
        if 2 * (n_groups := groups.max() + 1) * rows.shape[1] > tuning.GROUP_MOST_NUMBERS:
            break
        halves = _halves(rows, weights, groups, rng)
        largest = np.zeros(2 * n_groups)
        np.maximum.at(largest, halves, weight_of_equals)
        is_safe = largest <= tuning.GROUP_LARGEST_SHARE * np.bincount(halves, weights, 2 * n_groups)
        may_split = is_safe[::2] & is_safe[1::2]
        groups = _renumbered(np.where(may_split[groups], halves, 2 * groups))
    return groups


def means_of(rows: Rows, weights: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """In float64. An empty group's mean is zero."""
    shares = weights / np.bincount(groups, weights)[groups]
    return transposed_product(membership(groups, shares, n_groups), rows)


def group_means(
    centres: np.ndarray, rows: np.ndarray, weights: np.ndarray, is_row: np.ndarray
) -> Points:
    """Return the means of small groups within the centres' clusters, for dense rows."""
    groups = small_groups(rows, weights, nearest.assign(rows, weights, centres).labels, is_row)
    masses = np.bincount(groups, weights)
    means = means_of(rows, weights, groups, len(masses))
    return Points(means, masses, weights @ squared_lengths(rows - means[groups]))


def _renumbered(values: np.ndarray) -> np.ndarray:
    """Number the distinct values from 0."""
    return np.unique(values, return_inverse=True)[1]


def _halves(rows: Rows, weights: np.ndarray, groups: np.ndarray, rng: Generator) -> np.ndarray:
    """Halve each group by 2-means from a random cut. Group g gives 2g and 2g + 1."""
    n_groups = groups.max() + 1
    middles = means_of(rows, weights, groups, n_groups)
    normals = rng.normal(size=middles.shape)
    for _ in range(tuning.GROUP_LLOYD_ROUNDS + 1):
        cuts = np.einsum("ij,ij->i", middles, normals)
        halves = 2 * groups + (_along(rows, normals, groups) > cuts[groups])
        means = means_of(rows, weights, halves, 2 * n_groups)
        middles, normals = (means[1::2] + means[::2]) / 2, means[1::2] - means[::2]
    return halves


def _along(rows: Rows, directions: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's product with its group's direction."""
    if not issparse(rows):
        return np.einsum("ij,ij->i", rows, directions[groups])
    terms = rows.data * directions[for_entries(rows, groups), rows.indices]
    return np.bincount(for_entries(rows, np.arange(len(groups))), terms, len(groups))

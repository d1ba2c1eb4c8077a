"""Warnings of a fit that is of little use, such as one that is worse than the mean alone."""

import numpy as np

from dkcode import tuning
from dkcode.fitting.problem import Solution
from dkcode.maths.codebooks.named import OMP, Linear, LpBall, NonNegative
from dkcode.maths.objectives import Objective
from dkcode.maths.resolution import UNRESOLVED, drowned_columns
from dkcode.maths.statistics import Score
from dkcode.matrices import squared_lengths

# A loss under this share of the rows' squared length cannot be told from their variance.
_ROUNDING = 1e-11
# A column with under this share of the loss is as good as empty.
_EMPTY = 1e-8
_WORSE = "The loss, {:.3g}, is worse than the {:.3g} of using the mean for every row. "
_TOO_FEW_ROWS = "It has learnt from too few rows. Raise max_iter or max_time, or give it more."


def of_codes(fit: Solution, objective: Objective) -> list[Warning]:
    if not fit.losses:
        return []
    score, found = fit.score, if_worse_than_mean(fit.score, objective, fit.is_estimate)
    is_unused = score.usage.sum() < 1e-12 * score.loss
    if is_unused and (objective.codebook.is_penalised or not found):
        return _doubt(
            "Every code is zero, so nothing was learnt. The rows' root-mean-square length is "
            f"{np.sqrt(score.loss / score.weight):.3g}; a penalty such as alpha must be well under "
            "that."
        )
    return found or (_if_blind_to_columns(fit) if objective.mixes_atoms else [])


def if_still_gaining(fit: Solution, max_iter: float | None, tol: float) -> list[Warning]:
    """For a fit that the user's `max_iter` has stopped. With no `tol`, that was the aim."""
    if not (max_iter and tol and fit.losses) or fit.converged or fit.is_estimate:
        return []
    last = fit.score.total / fit.score.weight
    if not (gain := fit.losses[-1] - last) > tol * last > 0:
        return []
    return _doubt(
        f"The fit stopped at max_iter={max_iter:g} while its last pass still lowered the "
        f"objective by {gain / last:.2g} of it, more than tol={tol:g}. Raise max_iter to go on."
    )


def of_centres(
    fit: Solution, objective: Objective, dtype: np.dtype, on_sphere: bool
) -> list[Warning]:
    if fit.is_estimate:  # only a budget can leave centres worse than a mean, where that is allowed
        return [] if on_sphere else if_worse_than_mean(fit.score, objective, is_estimate=True)
    rounding = 4 * np.finfo(dtype).eps * float(np.abs(fit.atoms).max())
    is_exact = fit.losses and np.sqrt(fit.score.loss / fit.score.weight) <= rounding
    return if_clusters_are_empty("The data has", fit.score.usage) if is_exact else []


def if_clusters_are_empty(who_sees: str, counts: np.ndarray) -> list[Warning]:
    if (n_used := np.count_nonzero(counts)) == len(counts):
        return []
    return _doubt(
        f"{who_sees} only {n_used} distinct {'rows' if n_used > 1 else 'row'}, fewer than "
        f"n_clusters={len(counts)}. The other clusters are empty."
    )


def if_worse_than_mean(score: Score, objective: Objective, is_estimate: bool) -> list[Warning]:
    if not np.any(score.totals):
        return []
    totals = np.asarray(score.totals)
    energy, mean = totals[1] / totals[0], totals[2:] / totals[0]
    loss, variance = score.loss / score.weight, max(energy - mean @ mean, 0)
    margin = tuning.BASELINE_MARGIN_OF_ESTIMATE if is_estimate else tuning.BASELINE_MARGIN
    if loss <= margin * variance + _ROUNDING * energy:
        return []
    cause = _cause(score, objective, is_estimate, mean, loss - variance)
    return _doubt(_WORSE.format(loss, variance) + cause)


def if_subspace_worse_than_mean(loss: float, variance: float) -> list[Warning]:
    """For the estimates of a PCA that has read only some of the blocks."""
    is_worse = loss > tuning.BASELINE_MARGIN_OF_ESTIMATE * variance > 0
    return _doubt(_WORSE.format(loss, variance) + _TOO_FEW_ROWS) if is_worse else []


def _if_blind_to_columns(fit: Solution) -> list[Warning]:
    """Warn if all that is left to fit is too small for the codes."""
    score, atoms, code_gram = fit.score, fit.atoms, fit.code_gram
    if not 0 < score.loss < UNRESOLVED * score.usage @ squared_lengths(atoms):
        return []
    weighted = code_gram @ atoms if code_gram.ndim == 2 else code_gram[:, None] * atoms
    squares = np.abs(np.einsum("ij,ij->j", weighted, atoms))  # of each rebuilt column
    is_seen = squares > UNRESOLVED * squares.sum()
    is_lost = ~is_seen & (squares > _EMPTY * score.loss)
    # An exact fit has as small a loss, but it leaves no atom to spare beside the large columns.
    if is_seen.sum() >= len(atoms) or not is_lost.any():
        return []
    largest = int(squares.argmax())
    return _doubt(drowned_columns(largest, is_lost.sum(), "the codes cannot follow those"))


def _doubt(message: str) -> list[Warning]:
    from sklearn.exceptions import ConvergenceWarning  # here, so that workers do without it

    return [ConvergenceWarning(message)]


def _cause(
    score: Score, objective: Objective, is_estimate: bool, mean: np.ndarray, excess: float
) -> str:
    """Any scheme that can give the mean itself could have done as well, so ask why it cannot."""
    codebook, operators = objective.codebook, objective.operators
    length = float(np.linalg.norm(mean))
    (atom,) = operators.adopt(mean[None])
    along = max(atom @ mean, 0) ** 2 / (atom @ atom or 1)
    if length**2 - along > excess / 2:
        return (
            f"{type(operators).__name__} allows no atom in the mean's direction. "
            "Choose operators that do, such as FreeAtoms()."
        )
    if codebook.is_penalised and (not is_estimate or 2 * score.penalty > score.loss):
        return (
            f"The penalty shortens every code, and the rows lie {length:.3g} from zero. "
            "Lower it (alpha), or centre the rows."
        )
    if isinstance(codebook, LpBall):
        misses = bool(codebook.radius * np.linalg.norm(atom) < length)
        remedy = "Raise the radius above that, or free"
    else:
        scales_atoms = isinstance(codebook, Linear | NonNegative | OMP) or codebook.is_penalised
        misses, remedy = not (scales_atoms or np.isclose(atom @ atom, length**2, atol=0)), "Free"
    if misses:
        return (
            f"The codes and the atoms are both bounded, and the mean has length {length:.3g}. "
            f"{remedy} the atoms' length with CodingScheme(operators=FreeAtoms()) or "
            "FreeNonNegativeAtoms(), from dkcode.operators."
        )
    if is_estimate:
        return _TOO_FEW_ROWS
    return "It has not left a poor start. Raise max_iter, lower tol, or give another init."

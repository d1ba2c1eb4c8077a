"""Say why a fit is of little use: it is worse than the mean alone, or blind to small columns."""

import numpy as np

from dkcode.fitting.specs import Fit, Score
from dkcode.fitting.step import Scheme
from dkcode.maths.codebooks.named import OMP, Linear, LpBall, NonNegative
from dkcode.maths.resolution import UNRESOLVED, drowned_columns
from dkcode.matrices import squared_lengths

# A fit that only equals the mean, as one atom may, is not worse. An estimate is rougher.
_MARGIN, _MARGIN_OF_ESTIMATE = 1.01, 1.25
# A loss under this share of the rows' squared length cannot be told from their variance.
_ROUNDING = 1e-11
# A column with under this share of the loss is as good as empty.
_EMPTY = 1e-8
_TOO_FEW_ROWS = "It has learnt from too few rows. Raise max_iter or max_time, or give it more."


def why_worse_than_mean(score: Score, scheme: Scheme, is_estimate: bool) -> str | None:
    """Return the words of a warning, or None if the fit is no worse."""
    if not np.any(score.totals):
        return None
    totals = np.asarray(score.totals)
    energy, mean = totals[1] / totals[0], totals[2:] / totals[0]
    loss, variance = score.loss / score.weight, max(energy - mean @ mean, 0)
    margin = _MARGIN_OF_ESTIMATE if is_estimate else _MARGIN
    if loss <= margin * variance + _ROUNDING * energy:
        return None
    return _comparison(loss, variance) + _cause(score, scheme, is_estimate, mean, loss - variance)


def why_subspace_worse_than_mean(loss: float, variance: float) -> str | None:
    """For the estimates of a PCA that has read only some of the blocks."""
    is_worse = loss > _MARGIN_OF_ESTIMATE * variance > 0
    return _comparison(loss, variance) + _TOO_FEW_ROWS if is_worse else None


def why_blind_to_columns(fit: Fit) -> str | None:
    """Return the words of a warning if all that is left to fit is too small for the codes."""
    score, atoms, code_gram = fit.score, fit.atoms, fit.code_gram
    if not 0 < score.loss < UNRESOLVED * score.usage @ squared_lengths(atoms):
        return None
    weighted = code_gram @ atoms if code_gram.ndim == 2 else code_gram[:, None] * atoms
    squares = np.abs(np.einsum("ij,ij->j", weighted, atoms))  # of each rebuilt column
    is_seen = squares > UNRESOLVED * squares.sum()
    is_lost = ~is_seen & (squares > _EMPTY * score.loss)
    # An exact fit has as small a loss, but it leaves no atom to spare beside the large columns.
    if is_seen.sum() >= len(atoms) or not is_lost.any():
        return None
    return drowned_columns(int(squares.argmax()), is_lost.sum(), "the codes cannot follow those")


def _comparison(loss: float, variance: float) -> str:
    return (
        f"The loss, {loss:.3g}, is worse than the {variance:.3g} of using the mean for every row. "
    )


def _cause(score: Score, scheme: Scheme, is_estimate: bool, mean: np.ndarray, excess: float) -> str:
    """Any scheme that can give the mean itself could have done as well, so ask why it cannot."""
    codebook, operators, length = scheme.codebook, scheme.operators, float(np.linalg.norm(mean))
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

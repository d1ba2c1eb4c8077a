"""Say why a fit stands for the rows worse than their mean alone would."""

import numpy as np

from dkcode.core.codebooks.named import OMP, Linear, LpBall, NonNegative
from dkcode.solvers.alternation import Scheme
from dkcode.solvers.fit import Fit

# A fit that only equals the mean, as one atom may, is not worse. An estimate is rougher.
_MARGIN, _MARGIN_OF_ESTIMATE = 1.01, 1.25
# A loss under this share of the rows' squared length cannot be told from their variance.
_ROUNDING = 1e-11


def why_worse_than_mean(fit: Fit, scheme: Scheme) -> str | None:
    """Return the words of a warning, or None if the fit is no worse."""
    if not np.any(fit.score.totals):
        return None
    totals = np.asarray(fit.score.totals)
    energy, mean = totals[1] / totals[0], totals[2:] / totals[0]
    loss, variance = fit.score.loss / fit.score.weight, max(energy - mean @ mean, 0)
    margin = _MARGIN_OF_ESTIMATE if fit.is_estimate else _MARGIN
    if loss <= margin * variance + _ROUNDING * energy:
        return None
    return (
        f"The loss, {loss:.3g}, is worse than the {variance:.3g} of using the mean for every row. "
        + _cause(fit, scheme, mean, loss - variance)
    )


def _cause(fit: Fit, scheme: Scheme, mean: np.ndarray, excess: float) -> str:
    """Any scheme that can give the mean itself could have done as well, so ask why it cannot."""
    codebook, operators, length = scheme.codebook, scheme.operators, float(np.linalg.norm(mean))
    (atom,) = operators.adopt(mean[None])
    along = max(atom @ mean, 0) ** 2 / (atom @ atom or 1)
    if length**2 - along > excess / 2:
        return (
            f"{type(operators).__name__} allows no atom in the mean's direction. "
            "Choose operators that do, such as FreeAtoms()."
        )
    if codebook.is_penalised and (not fit.is_estimate or 2 * fit.score.penalty > fit.score.loss):
        return (
            f"The penalty shortens every code, and the rows lie {length:.3g} from zero. "
            "Lower it (alpha), or centre the rows."
        )
    has_any_length = isinstance(codebook, Linear | NonNegative | OMP)
    reach = np.linalg.norm(atom) * (codebook.radius if isinstance(codebook, LpBall) else 1)
    is_short = reach < length if isinstance(codebook, LpBall) else not np.isclose(reach, length)
    if is_short and not has_any_length:
        remedy = "Raise the radius above that, or free" if isinstance(codebook, LpBall) else "Free"
        return (
            f"The codes and the atoms are both bounded, and the mean has length {length:.3g}. "
            f"{remedy} the atoms' length with CodingScheme(operators=FreeAtoms()) or "
            "FreeNonNegativeAtoms(), from dkcode.operators."
        )
    if fit.is_estimate:
        return "The budget let it learn from too little of the data. Raise max_iter or max_time."
    return "It has not left a poor start. Raise max_iter, lower tol, or give another init."

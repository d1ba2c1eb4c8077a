"""Fit several K from the same reads, and recommend one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from dkcode import parameters, tuning
from dkcode.datasets.cleaning import complete_rows
from dkcode.estimators.base import CodingEstimator
from dkcode.estimators.inputs import as_table
from dkcode.estimators.splitting import split
from dkcode.estimators.trainable import Data, fit_together
from dkcode.theory.certificate import Certificate, rounded_down, rounded_up
from dkcode.theory.certifying import on_held_out, refuse_precomputed


class Row(NamedTuple):
    """The bounds are on the expected error, clipped at `cap` if that is not None."""

    k: int
    training_loss: float
    held_out_loss: float
    lower: float
    upper: float
    cap: float | None


@dataclass(frozen=True, repr=False)
class Selection:
    """The result of `select_k`.

    Attributes
    ----------
    k : int or None
        The recommendation; None if there is no clear answer.
    reason : str
    table : list of named tuples
        With k, training_loss, held_out_loss, lower, upper and cap. `pandas.DataFrame` takes it.
    models, certificates : dict by K
    delta : float
        The chance that any interval in the table is false.
    n_passes : int
    """

    k: int | None
    reason: str
    table: list[Row]
    models: dict[int, Any]
    certificates: dict[int, Certificate]
    delta: float
    n_passes: int

    def __repr__(self) -> str:
        cells = [("K", "training", "held out", "lower", "upper", "clipped at")]
        for k, training, held_out, lower, upper, cap in self.table:
            losses = f"{training:.4g}", f"{held_out:.4g}"
            clip = "" if cap is None else rounded_down(cap)
            cells.append((str(k), *losses, rounded_down(lower), rounded_up(upper), clip))
        lines = ["".join(f"{cell:>12}" for cell in row).rstrip() for row in cells]
        chance = f"All intervals hold together with probability at least {1 - self.delta:.10g}."
        return "\n".join([*lines, chance, self.reason])


def select_k(
    estimator: Any,
    X: Data,
    ks: Iterable[int],
    *,
    target: float | None = None,
    held_out: float = 0.2,
    delta: float = 0.05,
    radius: float | None = None,
    seed: int = 0,
) -> Selection:
    """Fit a clone of `estimator` for each K, and compare them on held-out rows.

    Parameters
    ----------
    estimator : dkcode estimator
    X : path or array of shape (n_rows, n_features)
    ks : whole numbers
    target : float, optional
        A mean squared error. The smallest K that is certified to meet it is recommended.
        Without it, the elbow of the held-out loss is.
    held_out, seed : float and int
        The share of the rows to hold out, and their seed, as in `split`.
    delta : float, default=0.05
        Shared among all the intervals.
    radius : float, optional
        As in `certify`.
    """
    if not isinstance(estimator, CodingEstimator):
        raise TypeError(f"Give a dkcode estimator, not a {type(estimator).__name__}.")
    refuse_precomputed(estimator)
    counts = sorted({parameters.integer("Each K", k, 1) for k in ks})
    if not counts:
        raise ValueError("Give at least one K.")
    delta = parameters.fraction("delta", delta)
    parameters.optional_positive("target", target)
    parameters.optional_positive("radius", radius)
    training, unseen = split(as_table(X), held_out, seed)
    if unseen.shape[0] < 2:
        raise ValueError(f"Only {unseen.shape[0]} row(s) would be held out; at least 2 are needed.")
    names = ("n_clusters", "n_components", "estimator__n_components")
    name = next(name for name in names if name in estimator.get_params())
    models = {k: clone(estimator).set_params(**{name: k}) for k in counts}
    fit_together(fitted := list(models.values()), training)
    rows, _ = complete_rows(unseen.source, None)
    results = on_held_out(fitted, rows, delta, radius, two_sided=True, cap=None)
    table, certificates = [], {}
    for k, (found, tally) in zip(counts, results, strict=True):
        loss, cap = tally.unclipped_total / tally.n_rows, found.cap if found.clipped else None
        table.append(Row(k, models[k].loss_, loss, found.lower or 0.0, found.upper, cap))
        certificates[k] = found
    best, reason = _at_elbow(table) if target is None else _meeting(target, table)
    n_passes = max(model.n_passes_ for model in fitted) + certificates[counts[0]].n_passes
    return Selection(best, reason, table, models, certificates, delta, n_passes)


def _meeting(target: float, table: list[Row]) -> tuple[int | None, str]:
    for row in table:
        # A bound above its own cap, or under the unclipped mean, certifies nothing of use.
        if max(row.upper, row.held_out_loss) <= target and (row.cap is None or row.upper < row.cap):
            return row.k, f"K = {row.k} is the smallest that is certified to meet {target:g}."
    is_near = any(row.held_out_loss <= target for row in table)
    advice = "More held-out rows would narrow the bounds." if is_near else "Try larger values."
    return None, f"No clear answer: no K is certified to meet {target:g}. {advice}"


def _at_elbow(table: list[Row]) -> tuple[int | None, str]:
    """On logarithmic axes, data without structure gives a line with no sharp bend."""
    if len(table) < 3:
        return None, "No clear answer: an elbow takes at least three values of K, or give a target."
    ks, losses = np.array([(row.k, row.held_out_loss) for row in table]).T
    drops = -np.diff(np.log(np.maximum(losses, max(1e-12 * losses.max(), 1e-300))))
    slopes = drops / np.diff(np.log(ks))
    steepest_later = np.maximum.accumulate(slopes[::-1])[::-1][1:]
    sharpness = slopes[:-1] / np.maximum(steepest_later, tuning.ELBOW_LEAST_SLOPE)
    sharpness[drops[:-1] < -np.log(1 - tuning.ELBOW_DROP)] = 0
    if sharpness.max() < tuning.ELBOW_SHARPNESS:
        return None, "No clear answer: the held-out loss has no elbow among these K. Give a target."
    k = table[int(sharpness.argmax()) + 1].k
    return k, f"K = {k} is the elbow: the held-out loss falls far more slowly after it."

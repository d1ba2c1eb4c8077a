"""Certificates from the paper's uniform bounds, and from held-out rows."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import log
from typing import Any

import numpy as np

from dkcode import bounds, parameters, tuning
from dkcode.datasets.cleaning import complete_rows
from dkcode.estimators.access import model_of, recipe_of, rows_for
from dkcode.estimators.base import CodingEstimator
from dkcode.estimators.trainable import Data
from dkcode.io.sources import Source
from dkcode.models.applying import blocks_to_measure
from dkcode.runtime import Run
from dkcode.theory.certificate import Certificate
from dkcode.theory.geometry import SLACK, Gap, Geometry, geometry_of
from dkcode.theory.measuring import Origin, Tally, draw_origin, tally_of

_INDEPENDENT = "The rows are independent draws from the distribution that new rows come from."
_UNSEEN = "These rows had no part in fitting or choosing the model."
_FIXED = "K and the other parameters were chosen without looking at these rows."
_HINT = "Certify it on rows that it was not fitted to, with held_out=True; dkcode.split makes some."


def certify(
    model: Any,
    X: Data,
    delta: float = 0.05,
    held_out: bool = False,
    radius: float | None = None,
    *,
    two_sided: bool = False,
    cap: float | None = None,
) -> Certificate:
    """Bound a fitted model's expected squared error on new rows, with probability 1 − delta.

    Parameters
    ----------
    model : fitted dkcode estimator
    X : path or array of shape (n_rows, n_features)
    delta : float, default=0.05
    held_out : bool, default=False
        Say True only if X had no part in fitting or choosing the model. The bound is then far
        tighter, and holds for every scheme. Otherwise X may be the training rows.
    radius : float, optional
        A length that no row can exceed, known without looking at X; with a kernel, a bound on
        √k(x, x). Without one, the bound is in general on a clipped error.
    two_sided : bool, default=False
        Give a lower bound too. Each side has half of delta.
    cap : float, optional
        For held-out rows: the error at which to clip, chosen without looking at them.
    """
    if not isinstance(model, CodingEstimator):
        raise TypeError(f"Give a fitted dkcode estimator, not a {type(model).__name__}.")
    rows, _ = complete_rows(rows_for(model, X), None)
    delta = parameters.fraction("delta", delta)
    two_sided = parameters.flag("two_sided", two_sided)
    parameters.optional_positive("radius", radius)
    parameters.optional_positive("cap", cap)
    if not parameters.flag("held_out", held_out):
        if cap is not None:
            raise ValueError("cap applies only with held_out=True.")
        return _uniform(model, rows, delta, radius, two_sided)
    refuse_precomputed(model)
    ((certificate, tally),) = on_held_out([model], rows, delta, radius, two_sided, cap)
    is_same = abs(tally.unclipped_total / tally.n_rows - model.loss_) < 1e-7 * model.loss_
    if is_same and tally.variance > 1e-3 * tally.mean**2:
        raise ValueError(
            "These rows have the model's training loss to seven digits, so they seem to be its "
            "training rows. Leave out held_out=True, or make held-out rows with dkcode.split."
        )
    if cap is None and 2 * tally.n_clipped > tally.n_rows:
        raise ValueError(
            f"Most errors are above the default cap of {certificate.cap:.3g}, which follows the "
            "training loss: the model is overfitted, or these rows differ. Give cap= or radius=."
        )
    return certificate


def refuse_precomputed(model: Any) -> None:
    if getattr(model, "kernel", None) == "precomputed":
        raise ValueError("Held-out errors need each k(x, x), which a precomputed kernel lacks.")


def on_held_out(
    models: Sequence[Any],
    rows: Source,
    delta: float,
    radius: float | None,
    two_sided: bool,
    cap: float | None,
) -> list[tuple[Certificate, Tally]]:
    """Certify models that differ only in K, in one pass. They share `delta`."""
    geometries, frozen = list(map(geometry_of, models)), list(map(model_of, models))
    known, notes = _known_radius(geometries[0], radius)
    delta = delta / len(models)
    limits = [geometry.largest_error(known) if known else None for geometry in geometries]
    # A cap that adds this little to the gap clips only very rare rows.
    factor = tuning.CAP_GAP_SHARE * rows.shape[0] / (7 / 3 * log(2 / delta))
    factor = max(factor, tuning.LEAST_CAP)
    caps = [
        min(cap or limit or factor * model.loss_, limit or np.inf)
        for model, limit in zip(models, limits, strict=True)
    ]
    with Run("certify") as run:
        blocks = blocks_to_measure(frozen, rows, run)
        each = [
            partial(tally_of, model.precise(), geometry.kernel, own_cap, Origin())
            for model, geometry, own_cap in zip(frozen, geometries, caps, strict=True)
        ]
        tallies = blocks.reduce_each(each, run)
    _check(tallies[0], known)
    side, results = delta / 2 if two_sided else delta, []
    for tally, own_cap, limit in zip(tallies, caps, limits, strict=True):
        certificate = _certificate(
            tally,
            partial(bounds.empirical_bernstein, variance=tally.variance, delta=side, b=own_cap),
            own_cap,
            two_sided,
            theorem="the empirical Bernstein bound",
            clipped=own_cap != limit,
            delta=delta,
            n_passes=blocks.passes(run),
            radius=known,
            assumptions=(_INDEPENDENT, _UNSEEN, *notes, *geometries[0].assumptions),
        )
        results.append((certificate, tally))
    return results


def _uniform(
    model: Any, rows: Source, delta: float, radius: float | None, two_sided: bool
) -> Certificate:
    geometry, cleaning = geometry_of(model), recipe_of(model).cleaning
    if cleaning.spread is not None or cleaning.kept is not None:
        raise ValueError(f"No theorem applies: the rows chose the columns or their scales. {_HINT}")
    if geometry.scheme is None:
        raise ValueError(f"No theorem applies to this model: {geometry.obstacle}. {_HINT}")
    if getattr(model, "kernel", None) == "precomputed" and rows.shape[0] != rows.shape[1]:
        raise ValueError("With a precomputed kernel, X must be the training rows' Gram matrix.")
    known, notes = _known_radius(geometry, radius)
    with Run("certify") as run:
        blocks = blocks_to_measure([frozen := model_of(model)], rows, run)
        may_shift = geometry.centres is not None and not (known or geometry.kernel)
        origin = draw_origin(blocks, run) if may_shift else Origin()
        measure = partial(tally_of, frozen.precise(), geometry.kernel, np.inf, origin)
        tally = blocks.reduce(measure, run)
    _check(tally, known)
    reach = known or max(tally.farthest[0], origin.reach) * (1 + SLACK)
    _require_in_class(geometry, reach, origin)
    gaps = geometry.gaps(reach)
    cap = reach**2 if geometry.centres is None else 4 * reach**2  # a centre may be a diameter away
    if known:  # this model's own largest error is what the bound has to beat
        cap = min(cap, geometry.largest_error(known) or cap)
    side = delta / 2 if two_sided else delta
    if not known:  # half of delta goes on the chance of rows beyond the sample's radius
        side /= 2

    def least(n_rows: int) -> tuple[float, str]:
        n_free = n_rows if known else n_rows - 1  # one row set the radius
        share = side / geometry.n_choices
        return min((bound(n_free, delta=share), name) for name, bound in gaps.items())

    def gap(n_rows: int) -> float:
        unseen = 0 if known else tally.mean / (n_rows - 1) + cap * -log(side) / n_rows
        return reach**2 * least(n_rows)[0] + unseen

    m = tally.n_rows
    if not known:
        where = f"the mean of {len(origin.numbers)} other rows" if origin.numbers else "zero"
        notes = (
            f"Only the rows seen are known to lie within {reach:.4g} of {where}. With the same "
            f"probability, at most a share {min(-log(side) / m, 1):.2g} of new rows lies beyond.",
        )
    return _certificate(
        tally,
        gap,
        cap,
        two_sided,
        lower_margin=0 if known else cap / (m - 1),
        theorem=least(m)[1],
        clipped=not known,
        delta=delta,
        n_passes=blocks.passes(run),
        radius=reach,
        assumptions=(_INDEPENDENT, _FIXED, *notes, *geometry.assumptions),
    )


def _certificate(
    tally: Tally, gap: Gap, cap: float, two_sided: bool, lower_margin: float = 0, **others: Any
) -> Certificate:
    """`gap` is a function of the number of rows. The lower bound may need a margin beyond it."""
    mean, width, rows_needed = tally.mean, gap(tally.n_rows), None
    if mean + width >= cap:
        with suppress(ValueError):  # no number of rows is enough
            rows_needed = bounds.rows_needed(gap, cap - mean)
    return Certificate(
        upper=mean + width,
        lower=max(mean - width - lower_margin, 0.0) if two_sided else None,
        empirical=mean,
        cap=cap,
        n_clipped=tally.n_clipped,
        n_rows=tally.n_rows,
        rows_needed=rows_needed,
        **others,
    )


def _known_radius(geometry: Geometry, stated: float | None) -> tuple[float | None, tuple[str, ...]]:
    """Return a radius that does not depend on the rows, and what stating it assumes."""
    if stated is not None and stated < (geometry.known_radius or np.inf):
        return stated * (1 + SLACK), (f"No row, seen or unseen, is longer than {stated:g}.",)
    return geometry.known_radius and geometry.known_radius * (1 + SLACK), ()


def _check(tally: Tally, radius: float | None) -> None:
    if tally.n_rows < 2:
        raise ValueError(f"A certificate needs at least 2 rows, not {tally.n_rows}.")
    length, row = tally.farthest
    if radius and length > radius:
        raise ValueError(
            f"Row {row} has length {length:.7g}, beyond radius={radius / (1 + SLACK):g}. "
            "The radius must hold for every possible row. If none is known, leave it out."
        )


def _require_in_class(geometry: Geometry, radius: float, origin: Origin) -> None:
    if geometry.centres is not None and geometry.centre_lengths(origin.point).max() > radius:
        fault = "its centres or its mean lie"
    elif geometry.is_radius_measured and geometry.code_radius > radius:
        fault = "the radius of its codes reaches"
    else:
        return
    raise ValueError(f"No theorem applies to this model: {fault} outside the rows' ball. {_HINT}")

"""Pictures that need no data."""

from typing import Any

import numpy as np
from sklearn.base import is_clusterer

from dkcode import parameters
from dkcode.estimators.access import recipe_of, require_fitted
from dkcode.plot import drawing
from dkcode.plot.drawing import Axes, Shape, axes_or_new


def loss(model: Any, ax: Axes = None) -> Axes:
    """Draw the objective met in each training pass, and that of the returned model."""
    require_fitted(model)
    ax, history = axes_or_new(ax), model.history_
    inner = getattr(model, "estimator_", model)
    is_penalised = getattr(inner, "objective_", inner.loss_) != inner.loss_
    ax.plot(np.arange(1, len(history) + 1), history, ".-", label="during training")
    if inner is model or not is_penalised:
        final = getattr(model, "objective_", model.loss_)
        ax.axhline(final, color="gray", linestyle="--", label=f"returned model: {final:.5g}")
    ax.set(title="Loss", xlabel="iteration")
    ax.set_ylabel("penalised objective" if is_penalised else "mean squared error")
    ax.ticklabel_format(axis="y", useOffset=False)
    drawing.whole_ticks(ax.xaxis)
    ax.legend()
    return ax


def atoms(model: Any, ax: Axes = None, *, shape: Shape = None, limit: int | None = None) -> Axes:
    """Draw the first `limit` atoms: by default 256 as images or maps, or 10 as spectra.

    `shape` is that of one row: (height, width), (height, width, 3), or (n_columns,) for spectra.
    By default it is the shape in the training data, or a square if the width allows.
    """
    require_fitted(model)
    if hasattr(model, "landmarks_"):
        raise ValueError("Atoms in a kernel's space cannot be drawn. Try plot.codes or plot.usage.")
    ax, image = axes_or_new(ax), drawing.image_shape(model, shape)
    limit = parameters.optional_integer("limit", limit, 1) or (256 if image else 10)
    rows, cleaning = model.components_[:limit], recipe_of(model).cleaning
    # Centres are points, in the data's units. Other atoms are directions.
    rows = cleaning.undone(rows) if is_clusterer(model) else cleaning.widened(rows)
    if image:
        drawing.draw_images(ax, model, rows, image, None, own_scales=not is_clusterer(model))
    else:
        ax.plot(rows.T, linewidth=1, label=[str(k) for k in range(len(rows))])
        ax.legend(ncols=5, fontsize="small", title="atom")
        drawing.name_columns(ax, model)
    n_atoms = len(model.components_)
    ax.set_title(f"Atoms (the first {limit} of {n_atoms})" if limit < n_atoms else "Atoms")
    return ax


def scree(model: Any, ax: Axes = None) -> Axes:
    """Draw the share of the variance that each component of a PCA explains."""
    require_fitted(model)
    shares = getattr(getattr(model, "estimator_", model), "explained_variance_ratio_", None)
    if shares is None:
        raise ValueError(f"A scree plot is for PCA, not for {type(model).__name__}.")
    ax, numbers = axes_or_new(ax), np.arange(1, len(shares) + 1)
    ax.bar(numbers, shares, label="each")
    ax.plot(numbers, shares.cumsum(), ".-", color="C1", label="together")
    ax.set(title="Variance explained", xlabel="component", ylabel="share", ylim=(0, 1.03))
    drawing.whole_ticks(ax.xaxis)
    ax.legend()
    return ax


def selection(result: Any, ax: Axes = None) -> Axes:
    """Draw the table of `select_k`."""
    ax, (ks, training, held_out, lower, upper, _) = axes_or_new(ax), zip(*result.table, strict=True)
    ax.fill_between(ks, lower, upper, alpha=0.2, label=f"{1 - result.delta:.0%} bounds")
    ax.plot(ks, held_out, "o-", label="held out")
    ax.plot(ks, training, ".--", color="gray", label="training")
    if result.k:
        ax.axvline(result.k, color="C1", label=f"recommended: {result.k}")
    ax.set(title="Choosing K", xlabel="K", ylabel="mean squared error", xscale="log")
    ax.set_xticks(ks, map(str, ks))
    ax.minorticks_off()
    ax.legend()
    return ax

"""Pictures of a model on data."""

from typing import Any

import numpy as np
from sklearn.base import is_clusterer

from dkcode import parameters
from dkcode.estimators.access import model_of, recipe_of
from dkcode.estimators.pca import PCA
from dkcode.maths.statistics import WorstRows
from dkcode.matrices import Rows, dense, unit_rows
from dkcode.plot.drawing import (
    Axes,
    Shape,
    axes_or_new,
    draw_images,
    image_shape,
    name_columns,
    upright,
    whole_ticks,
)
from dkcode.plot.gathering import applied, cluster_sizes, rebuilt, sample_of, worst_of


def usage(model: Any, X: Any, ax: Axes = None) -> Axes:
    """Draw each cluster's size, in one pass; or each atom's mean coefficient, from a sample."""
    if is_clusterer(model):
        values, words = cluster_sizes(model, X), ("Cluster sizes", "cluster", "rows")
    else:
        values = np.abs(applied(model_of(model).encode, sample_of(model, X, 10_000))).mean(axis=0)
        words = ("Atom usage", "atom", "mean absolute coefficient")
    ax = axes_or_new(ax)
    ax.bar(np.arange(len(values)), values, width=0.8 if len(values) < 100 else 1)
    ax.set(title=words[0], xlabel=words[1], ylabel=words[2])
    whole_ticks(ax.xaxis)
    return ax


def codes(model: Any, X: Any, ax: Axes = None, *, n_rows: int = 3000) -> Axes:
    """Scatter a sample's codes, in their plane of most variance if K is above 2.

    For a clusterer it scatters the rows, coloured by their labels.
    """
    rows = sample_of(model, X, parameters.integer("n_rows", n_rows, 1))
    labels = applied(model_of(model).labels, rows) if is_clusterer(model) else None
    points = applied(model_of(model).encode, rows) if labels is None else rows
    names = [f"{'atom' if labels is None else 'column'} {k}" for k in range(2)]
    if points.shape[1] > 2 and points.shape[0] > 2:
        points = applied(model_of(PCA(2, tol=1e-2, random_state=0).fit(points)).encode, points)
        names = ["first principal direction", "second principal direction"]
    points = dense(points)
    if points.shape[1] == 1:
        points, names[1] = np.column_stack([points, np.arange(len(points))]), "sampled row"
    ax = axes_or_new(ax)
    colours = {} if labels is None else {"c": labels % 20, "cmap": "tab20", "vmin": 0, "vmax": 19}
    ax.scatter(
        points[:, 0],
        points[:, 1],
        s=7 if len(points) > 300 else 30,
        alpha=0.7,
        linewidths=0,
        **colours,
    )
    title = "Codes of {:,} rows" if labels is None else "{:,} rows, by cluster"
    ax.set(title=title.format(len(points)), xlabel=names[0], ylabel=names[1])
    return ax


def reconstructions(
    model: Any, X: Any, ax: Axes = None, *, n_rows: int = 6, shape: Shape = None
) -> Axes:
    """Draw random rows with their reconstructions. `shape` is as in `atoms`."""
    if not hasattr(model, "inverse_transform"):
        raise ValueError("A reconstruction in a kernel's space cannot be drawn.")
    rows = sample_of(model, X, parameters.integer("n_rows", n_rows, 1))
    return _compare(model, rows, None, "Rows and their reconstructions", axes_or_new(ax), shape)


def worst_rows(
    model: Any, X: Any, ax: Axes = None, *, n_rows: int = 6, shape: Shape = None
) -> Axes:
    """Draw the rows with the largest errors, which takes one pass."""
    worst = worst_of(model, X, parameters.integer("n_rows", n_rows, 1))
    return draw_worst(model, worst, axes_or_new(ax), shape)


def draw_worst(model: Any, worst: WorstRows, ax: Axes, shape: Shape = None) -> Axes:
    return _compare(model, worst.rows, worst.numbers, "The worst-fitted rows", ax, shape)


def _compare(model: Any, rows: Rows, numbers: Any, title: str, ax: Axes, shape: Shape) -> Axes:
    rows = unit_rows(dense(rows))[0] if getattr(model, "spherical", False) else dense(rows)
    can_decode = hasattr(model, "inverse_transform")
    versions = [rows, rebuilt(model_of(model), rows)] if can_decode else [rows]
    versions = [recipe_of(model).cleaning.undone(version) for version in versions]
    names = [f"{number:,}" for number in (() if numbers is None else numbers)]
    if image := image_shape(model, shape):
        both = upright(model, np.vstack(versions), image)
        down, across = draw_images(ax, both, image, len(rows), own_scales=False)
        ax.set_yticks((np.arange(len(versions)) + 0.4) * down, ["row", "rebuilt"][: len(versions)])
        ax.set_xticks((np.arange(len(names)) + 0.4) * across, names, fontsize="small")
        ax.tick_params(length=0)
    else:
        for version, style, label in zip(versions, ("-", "--"), ("row", "rebuilt"), strict=False):
            for place, row in enumerate(version):
                text = None if place else label
                text = (names[place] if style == "-" else None) if names else text
                ax.plot(row, style, color=f"C{place}", linewidth=1, label=text)
        ax.legend(ncols=3, fontsize="small")
        name_columns(ax, model)
        title += " (dashed: rebuilt)" * bool(names and versions[1:])
    ax.set_title(title)
    return ax

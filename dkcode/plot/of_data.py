"""Pictures of a model on data."""

from itertools import zip_longest
from typing import Any

import numpy as np
from sklearn.base import is_clusterer

from dkcode import parameters, tuning
from dkcode.estimators.access import model_of, recipe_of
from dkcode.estimators.pca import PCA
from dkcode.maths.statistics import WorstRows
from dkcode.matrices import Rows, dense, unit_rows
from dkcode.plot import drawing
from dkcode.plot.drawing import Axes, Shape, axes_or_new
from dkcode.plot.gathering import applied, cluster_sizes, rebuilt, sample_of, worst_of


def usage(model: Any, X: Any, ax: Axes = None) -> Axes:
    """Draw each cluster's size, in one pass; or each atom's mean coefficient, from a sample."""
    if is_clusterer(model):
        values = cluster_sizes(model, X)
        words = {"title": "Cluster sizes", "xlabel": "cluster", "ylabel": "rows"}
    else:
        rows = sample_of(model, X, tuning.USAGE_ROWS)
        values = np.abs(applied(model_of(model).encode, rows)).mean(axis=0)
        words = {"title": "Atom usage", "xlabel": "atom", "ylabel": "mean absolute coefficient"}
    ax = axes_or_new(ax)
    ax.bar(np.arange(len(values)), values, width=0.8 if len(values) < 100 else 1)
    ax.set(**words)
    drawing.whole_ticks(ax.xaxis)
    return ax


def codes(model: Any, X: Any, ax: Axes = None, *, n_rows: int = 3000) -> Axes:
    """Scatter a sample's codes, in their plane of most variance if K is above 2.

    For a clusterer it scatters the rows, coloured by their labels.
    """
    rows = sample_of(model, X, parameters.integer("n_rows", n_rows, 1))
    colours: dict[str, Any] = {}
    if (frozen := model_of(model)).is_clustering:
        points, names, title = rows, ["column 0", "column 1"], "{:,} rows, by cluster"
        colours = {"c": applied(frozen.labels, rows) % 20, "cmap": "tab20", "vmin": 0, "vmax": 19}
    else:
        points = applied(frozen.encode, rows)
        names, title = ["atom 0", "atom 1"], "Codes of {:,} rows"
    if points.shape[1] > 2 and points.shape[0] > 2:
        points = applied(model_of(PCA(2, tol=1e-2, random_state=0).fit(points)).encode, points)
        names = ["first principal direction", "second principal direction"]
    points = dense(points)
    if points.shape[1] == 1:
        points, names[1] = np.column_stack([points, np.arange(len(points))]), "sampled row"
    ax = axes_or_new(ax)
    size = 7 if len(points) > 300 else 30
    ax.scatter(points[:, 0], points[:, 1], s=size, alpha=0.7, linewidths=0, **colours)
    ax.set(title=title.format(len(points)), xlabel=names[0], ylabel=names[1])
    return ax


def reconstructions(
    model: Any, X: Any, ax: Axes = None, *, n_rows: int = 6, shape: Shape = None
) -> Axes:
    """Draw random rows with their reconstructions. `shape` is as in `atoms`."""
    if not hasattr(model, "inverse_transform"):
        raise ValueError("A reconstruction in a kernel's space cannot be drawn.")
    rows = sample_of(model, X, parameters.integer("n_rows", n_rows, 1))
    return _compare(model, rows, (), "Rows and their reconstructions", axes_or_new(ax), shape)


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
    versions = [rows]
    if hasattr(model, "inverse_transform"):
        versions.append(rebuilt(model_of(model), rows))
    versions = [recipe_of(model).cleaning.undone(version) for version in versions]
    names = [f"{number:,}" for number in numbers]
    if image := drawing.image_shape(model, shape):
        both = np.vstack(versions)
        down, across = drawing.draw_images(ax, model, both, image, len(rows), own_scales=False)
        ax.set_yticks((np.arange(len(versions)) + 0.4) * down, ["row", "rebuilt"][: len(versions)])
        ax.set_xticks((np.arange(len(names)) + 0.4) * across, names, fontsize="small")
        ax.tick_params(length=0)
    else:
        legends = (names, []) if names else (["row"], ["rebuilt"])
        for version, style, legend in zip(versions, ("-", "--"), legends, strict=False):
            for place, (row, label) in enumerate(zip_longest(version, legend)):
                ax.plot(row, style, color=f"C{place}", linewidth=1, label=label)
        ax.legend(ncols=3, fontsize="small")
        drawing.name_columns(ax, model)
        if names and len(versions) > 1:
            title += " (dashed: rebuilt)"
    ax.set_title(title)
    return ax

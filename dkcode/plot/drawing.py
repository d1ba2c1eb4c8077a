"""What the pictures share: axes, and rows drawn as images or as curves."""

from collections.abc import Sequence
from math import ceil, isqrt, prod, sqrt
from typing import Any

import numpy as np

from dkcode.estimators.access import recipe_of

Axes = Any
Shape = Sequence[int] | None

# The names of more columns than this would overlap.
_MOST_NAMES = 30


def axes_or_new(ax: Axes) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def image_shape(model: Any, shape: Shape) -> tuple[int, ...] | None:
    """Rows are images if they were stored so, or if they have no names and could be square."""
    width = model.n_features_in_
    if shape is not None:
        if prod(shape) != width:
            raise ValueError(f"shape={tuple(shape)} does not hold the {width} columns of a row.")
        return tuple(shape) if len(shape) > 1 else None
    if len(stored := recipe_of(model).feature_shape) > 1:
        return stored
    side = isqrt(width)
    is_square = side >= 5 and side**2 == width and not hasattr(model, "feature_names_in_")
    return (side, side) if is_square else None


def draw_images(
    ax: Axes, model: Any, rows: np.ndarray, shape: tuple, n_across: int | None, own_scales: bool
) -> tuple[int, int]:
    """Draw a mosaic, and return the distance between its tiles, down and across."""
    from matplotlib import colormaps

    if (recipe := recipe_of(model)).is_south_first and shape == recipe.feature_shape:
        rows = rows.reshape(-1, *shape)[:, ::-1].reshape(len(rows), -1)  # north at the top
    is_signed = np.nanmin(rows) < -0.2 * np.nanmax(rows)
    scaled = _to_unit_range(rows, is_signed, axis=1 if own_scales else None)
    is_colour = len(shape) == 3 and shape[2] == 3
    tiles = scaled.reshape(len(rows), *(shape if is_colour else (-1, shape[-1])))
    if not is_colour:
        colours = colormaps["RdBu_r" if is_signed else "gray"].with_extremes(bad="#c9b994")
        tiles = colours(tiles)[..., :3]
    height, width = tiles.shape[1:3]
    gap = max(max(height, width) // 16, 1)
    n_across = n_across or min(ceil(sqrt(1.5 * len(rows) * height / width)), len(rows))
    down, across = height + gap, width + gap
    mosaic = np.ones((ceil(len(rows) / n_across) * down - gap, n_across * across - gap, 3))
    for index, tile in enumerate(np.nan_to_num(tiles, nan=0.8)):
        top, left = index // n_across * down, index % n_across * across
        mosaic[top : top + height, left : left + width] = tile
    ax.imshow(mosaic, interpolation="nearest")
    ax.set(xticks=[], yticks=[], frame_on=False)
    return down, across


def name_columns(ax: Axes, model: Any) -> None:
    names = getattr(model, "feature_names_in_", ())
    if 0 < len(names) <= _MOST_NAMES:
        short = [name if len(name) <= 20 else f"{name[:19]}…" for name in names]
        ax.set_xticks(range(len(names)), short, rotation=45, ha="right", parse_math=False)
    else:
        ax.set_xlabel("column")


def whole_ticks(axis: Any) -> None:
    axis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def _to_unit_range(rows: np.ndarray, is_signed: bool, axis: int | None) -> np.ndarray:
    high = np.nanmax(np.abs(rows) if is_signed else rows, axis=axis, keepdims=True)
    low = -high if is_signed else np.nanmin(rows, axis=axis, keepdims=True)
    return (rows - low) / np.where(high > low, high - low, 1)

"""Bring models and checkpoints of earlier formats up to date."""

from dataclasses import replace
from typing import Any

import numpy as np

from dkcode.fitting.stream import Stream
from dkcode.maths.statistics import Anchor, Points
from dkcode.matrices import dense
from dkcode.runtime import Weighted


def current_stream(stream: Any) -> Any:
    """In format 1, a k-means fit's centres led the reservoir, and a weightless anchor had its loss.

    Left there, they would be counted as training rows.
    """
    if not isinstance(stream, Stream) or not isinstance(anchor := stream.anchor, Anchor):
        return stream
    if anchor.code_gram.ndim == 2:
        return stream
    rows, weights = stream.reservoir
    centres = {centre.tobytes() for centre in anchor.atoms.astype(rows.dtype)}
    first = dense(rows[: len(anchor.atoms)])
    is_centre = np.zeros(len(weights), bool)
    is_centre[: len(first)] = [row.tobytes() in centres for row in first]
    means = Points(dense(rows[is_centre]), weights[is_centre], anchor.loss)
    return replace(stream, reservoir=Weighted(rows[~is_centre], weights[~is_centre]), anchor=means)


def checkpoint_of_format_1(node: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    raise NotImplementedError

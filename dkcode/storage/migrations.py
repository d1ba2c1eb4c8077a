"""Bring models and checkpoints of earlier formats up to date."""

from dataclasses import replace
from typing import Any

import numpy as np

from dkcode.fitting.fits import Choice
from dkcode.fitting.stream import Stream
from dkcode.maths.moments import Moments
from dkcode.maths.statistics import Anchor, Points, Statistics
from dkcode.matrices import dense
from dkcode.runtime import Entry, Weighted
from dkcode.runtime.tree import PartialSum, Several
from dkcode.storage import schema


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
    """Format 1 listed its entries in order. A stage that had only begun had the state None."""
    facts = schema.rebuild(node["dict"]["facts"], arrays)
    estimator = facts.get("estimator: the estimator", facts["the estimator"])
    entries: dict[str, Entry] = {}
    within, loop, n_refusals, n_starts = "", "moments", 0, 0
    for record in node["dict"]["entries"]:
        old = schema.rebuild({"dict": record["record"][1]}, arrays)
        key, state = old["name"], old["state"]
        match key, state:
            case "plan", str():  # a route for which there was too little memory
                key, n_refusals = None, n_refusals + 1
            case "plan", (edges, sample_rows):
                within = "inner/" if entries else ""
                state = Choice("", n_refusals, edges, sample_rows)
            case "starts", None:  # all that follows lies inside it
                within += "starts/"
            case "share", _ if estimator == "SparseCoding" and not within.endswith("starts/"):
                key = "measure radius/share"
            case "passes", pairs:
                key = loop = f"start {n_starts}/refine"
                state = pairs and [s._replace(best_atoms=a if s.losses else None) for s, a in pairs]
                n_starts += 1
            case "krylov", _:
                loop = key
            case "partition", _:
                key = "fit 0/partition"
            case "sweep", _:
                key = "fit 0/partition/sweep"
            case "pass", PartialSum(levels=levels):
                key = _key_of_pass(levels[0][2], loop)
        if key and state is not None:
            entries[within + key] = Entry(state, old["rows_read"], old["generators"][-1])
    return {"facts": facts, "entries": entries}


def _key_of_pass(summary: Any, loop: str) -> str | None:
    """What a pass adds up tells its stage. Passes without a key are read again."""
    match summary:
        case Moments() | Several(summaries=(Statistics(), *_)):
            return f"{loop}/pass"
        case Several(summaries=(Moments(), *_)):
            return "moments/float32/pass"
        case (Weighted(), *_):
            return "sample/pass"
    return None

"""Dropping missing values and scaling, inside each read."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import issparse

from dkcode.io.checks import NothingToFit, check_rows, incomplete
from dkcode.io.sources import DaskSource, MappedSource, Source
from dkcode.matrices import Block, Rows, dense, entries, unit_rows, with_entries
from dkcode.runtime import Blocks, Demand, Run

SCALINGS = ("standard", "deviation", "unit")


class Cleaning(NamedTuple):
    kept: np.ndarray | None = None  # a mask of the columns
    skips_rows: bool = False
    centre: np.ndarray | None = None  # for the kept columns, as is the next
    spread: np.ndarray | None = None
    has_unit_rows: bool = False

    @classmethod
    def learnt(cls, rows: Source, drop_missing: str | None, scale: str | None) -> Self:
        """Dropping columns and scaling them take one pass, together."""
        plain = cls(skips_rows=drop_missing == "rows", has_unit_rows=scale == "unit")
        if drop_missing != "columns" and scale in (None, "unit"):
            return plain
        with Run("open_data") as run:
            blocks = _unchecked(rows, None, run).opened(run)
            survey = blocks.reduce(partial(_survey, drop_missing), run)
        kept = survey.n_missing == 0
        if not survey.n_rows or not kept.any():
            what, other = ("column", "rows") if survey.n_rows else ("row", "columns")
            raise ValueError(f'Every {what} has a missing value. Try drop_missing="{other}".')
        plain = plain._replace(kept=None if kept.all() else kept)
        if scale in (None, "unit"):
            return plain
        mean, spread = survey.mean[kept], np.sqrt(survey.scatter[kept] / survey.n_rows)
        spread[spread <= 1e-11 * np.abs(mean)] = 1  # a constant column
        centres = scale == "standard" and not rows.is_sparse
        return plain._replace(centre=mean if centres else None, spread=spread)

    @property
    def changes_rows(self) -> bool:
        return self.kept is not None or self.scale is not None

    @property
    def scale(self) -> str | None:
        """The name of the scaling. For sparse rows, "standard" comes to "deviation"."""
        if self.spread is None:
            return "unit" if self.has_unit_rows else None
        return "deviation" if self.centre is None else "standard"

    def applied(self, rows: Source) -> Source:
        if not (self.changes_rows or self.skips_rows):
            return rows
        width = rows.shape[1] if self.kept is None else int(self.kept.sum())
        is_sparse = rows.is_sparse and self.centre is None
        cleaned = MappedSource(rows, self._clean, width, is_sparse=is_sparse)
        cleaned.skips_missing = self.skips_rows
        return cleaned

    def _clean(self, rows: Rows, start: int) -> Rows:
        dtype = rows.dtype
        if self.kept is not None:
            rows = rows[:, np.flatnonzero(self.kept)]
        if self.centre is not None:
            rows = dense(rows) - self.centre
        if self.spread is not None and issparse(rows):
            rows = with_entries(rows, rows.data / self.spread[rows.indices])
        elif self.spread is not None:
            rows = rows / self.spread
        return (unit_rows(rows)[0] if self.has_unit_rows else rows).astype(dtype, copy=False)

    def undone(self, rows: np.ndarray) -> np.ndarray:
        """Return to the data's units and columns. Lengths that were scaled away stay lost."""
        if self.spread is not None:
            centre = 0 if self.centre is None else self.centre
            rows = (rows * self.spread + centre).astype(rows.dtype)
        return self.widened(rows)

    def widened(self, rows: np.ndarray) -> np.ndarray:
        """Put NaN where columns were dropped."""
        if self.kept is None:
            return rows
        wide = np.full((len(rows), len(self.kept)), np.nan, rows.dtype)
        wide[:, self.kept] = rows
        return wide


def complete_rows(rows: Source, weights: Source | None) -> tuple[Source, Source | None]:
    """Leave out the rows that are to be skipped, so that the others can be counted."""
    if not rows.skips_missing:
        return rows, weights
    with Run("drop_missing") as run:
        blocks = _unchecked(rows, weights, run)
        sizes = blocks.opened(run).reduce(_count_complete, run)
    if not sum(sizes):
        raise NothingToFit('Every row has a missing value. Try drop_missing="columns".')
    meta = np.empty((0, rows.shape[1]), rows.dtype)
    left = blocks.lazily(_complete, "complete", rows.like(meta), sizes)
    source = DaskSource(left, rows.row_entries if rows.is_sparse else None)
    source.passes_spent = rows.passes_spent + 1
    source.watches = blocks.watches
    if not weights:
        return source, None
    weights = DaskSource(blocks.lazily(_weights_left, "complete", np.empty(0), sizes))
    weights.watches = blocks.watches
    return source, weights


@dataclass(frozen=True)
class _Survey:
    n_rows: int
    n_missing: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray

    def __add__(self, other: Self) -> Self:
        n_rows, gap = self.n_rows + other.n_rows, other.mean - self.mean
        share = other.n_rows / max(n_rows, 1)
        scatter = self.scatter + other.scatter + self.n_rows * share * gap**2
        n_missing = self.n_missing + other.n_missing
        return type(self)(n_rows, n_missing, self.mean + share * gap, scatter)


def _unchecked(rows: Source, weights: Source | None, run: Run) -> Blocks:
    """Blocks in which missing values are neither refused nor passed over."""
    raw = MappedSource(rows, _as_read, rows.shape[1], is_sparse=rows.is_sparse)
    raw.is_checked = raw.skips_missing = False
    return Blocks.planned(raw, weights, Demand(1, row_bytes=2 * rows.bytes_a_row(8)), run)


def _survey(drop_missing: str | None, block: Block) -> _Survey:
    rows, width = block.rows, block.rows.shape[1]
    gaps = np.isnan(entries(rows)) if drop_missing else np.zeros(rows.size, bool)
    values = np.where(gaps, 0, entries(rows))
    filled: Any = with_entries(rows, values) if issparse(rows) else values.reshape(rows.shape)
    check_rows(filled, block.start)
    n_missing = np.zeros(width, int)
    if drop_missing == "rows":
        filled = filled[~incomplete(rows)]
    elif gaps.any():
        columns = rows.indices[gaps] if issparse(rows) else np.flatnonzero(gaps) % width
        n_missing = np.bincount(columns, minlength=width)
    n_rows, filled = filled.shape[0], filled.astype(np.float64)
    mean = filled.sum(axis=0) / max(n_rows, 1)
    if not issparse(filled):
        filled -= mean
        return _Survey(n_rows, n_missing, mean, np.einsum("ij,ij->j", filled, filled))
    squares = np.bincount(filled.indices, (filled.data - mean[filled.indices]) ** 2, width)
    n_zeros = n_rows - np.bincount(filled.indices, minlength=width)
    return _Survey(n_rows, n_missing, mean, squares + n_zeros * mean**2)


def _as_read(rows: Rows, start: int) -> Rows:
    return rows


def _count_complete(block: Block) -> tuple[int]:
    return (int(np.count_nonzero(~incomplete(block.rows))),)


def _complete(block: Block) -> Rows:
    return block.rows[~incomplete(block.rows)]


def _weights_left(block: Block) -> np.ndarray:
    return block.weights[~incomplete(block.rows)]

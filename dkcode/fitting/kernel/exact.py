"""Exact kernel k-means: Lloyd's algorithm with the labels as its state (Bauckhage, 2015)."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dkcode import caller, tuning
from dkcode.fitting.kernel.gram import Gram
from dkcode.fitting.kernel.landmarks import KernelSample, KernelSettings
from dkcode.io.sources import Source
from dkcode.maths.kernels.features import as_squared_distances
from dkcode.runtime import Blocks, Demand, Kept, Run


@dataclass(frozen=True)
class Partition:
    """Labels, and what follows from the centres that they define."""

    labels: np.ndarray
    sums: list[Kept]
    counts: np.ndarray  # (K,) the clusters' weights
    norms: np.ndarray  # (K,) the centres' squared lengths; infinite for an empty cluster
    objective: float
    nearest: np.ndarray  # each row's nearest centre; of tied ones, its own
    errors: np.ndarray  # its squared distance to that centre
    #: The objective before each iteration, as a mean.
    history: tuple[float, ...] = ()
    converged: bool = False


def exact_demand(start: Demand, settings: KernelSettings, n_clusters: int, rows: Source) -> Demand:
    """Add to the demand of the Nyström start. The model keeps every row, so the client must."""
    n_rows, width = rows.shape
    sums, partitions = 8 * n_clusters * n_rows, 100 * n_rows  # a dozen numbers a row
    if settings.is_stored:
        client = start.client_bytes + partitions + 2 * sums
        row_bytes = start.row_bytes + 16 * width
        return replace(start, row_bytes=row_bytes, client_bytes=client, kept_bytes=2 * sums)
    data, n_bands = n_rows * rows.bytes_a_row(rows.dtype.itemsize), tuning.n_bands(n_rows)
    band = rows.read_bytes(-(-n_rows // n_bands)) + (3 * data + 5 * sums) // n_bands
    return replace(
        start,
        task_bytes=start.task_bytes + band + 8 * 4096 * 2 * width,
        client_bytes=start.client_bytes + partitions + 2 * data,
        kept_bytes=data + 4 * sums,
        rereads=False,
    )


def warn_if_long(drawn: KernelSample, blocks: Blocks) -> None:
    """Time one tile of the Gram matrix."""
    height = tuning.GRAM_TILE_ROWS
    kernel, rows, width = drawn.kernel, drawn.common.rows[: 2 * height], blocks.source.shape[1]
    is_cheap = blocks.n_rows**2 * kernel.entry_work(width) < tuning.CHEAP_GRAM_WORK
    if drawn.numbers is not None or is_cheap:
        return
    tiler = kernel.against(rows)
    tiler(rows[:1])  # compiles
    rows = np.resize(rows, (height, width))
    start = time.perf_counter()
    n_entries = tiler(rows).size
    seconds = (time.perf_counter() - start) * blocks.n_rows**2 / n_entries
    n_threads = min(blocks.executor.n_threads(), tuning.n_bands(blocks.n_rows))
    if (seconds := tuning.EXACT_SWEEPS * seconds / n_threads) > tuning.LONG_FIT_SECONDS:
        caller.warn(
            f"An exact fit of {blocks.n_rows:,} rows will take about {seconds / 3600:,.1f} hours "
            f'on {n_threads} thread(s). solver="nystroem" takes a few passes instead.'
        )


def fit_exactly(
    gram: Gram, labels: np.ndarray, max_iter: float, tol: float, run: Run, may_end_early: bool
) -> Partition:
    total, run = gram.weights.sum(), run.part("partition")

    def step(old: Partition) -> Partition:
        labels, history = _repaired(gram, old), (*old.history, old.objective / total)
        run.progress.begin(f"iteration {len(history)}", 1)
        if not gram.weights[labels != old.labels].any():
            return replace(old, labels=labels, history=history, converged=True)
        new = _evaluate(gram, labels, gram.update(old.sums, old.labels, labels))
        run.progress.advance()
        has_levelled = tol > 0 and old.objective - new.objective <= tol * new.objective
        return replace(new, history=history, converged=has_levelled)

    def stop(partition: Partition) -> bool:
        return partition.converged or len(partition.history) >= max_iter

    def observe(partition: Partition) -> None:
        run.clock.offer((lambda: partition) if may_end_early else None)
        if partition.history:
            run.report(len(partition.history), partition.history[-1])

    def gather(partition: Partition) -> tuple[Any, ...]:
        return partition.labels, gram.gather(partition.sums), partition.history, partition.converged

    # The sums depend on the order of past moves, so a new sweep would not give the same bits.
    saved, record = run.resume_from_workers(gather)
    if saved:
        first = _evaluate(gram, saved[0], gram.workers.put("sums", saved[1]))
        first = replace(first, history=saved[2], converged=saved[3])
    else:
        first = _evaluate(gram, labels, gram.sweep(labels, run.part("sweep")))
    return run.clock.best_effort(lambda: run.aside().iterate(step, first, stop, [record, observe]))


def _evaluate(gram: Gram, labels: np.ndarray, sums: list[Kept]) -> Partition:
    calls = [(part, labels[band]) for part, band in zip(sums, gram.bands, strict=True)]
    own = np.concatenate(gram.workers.fetch("sizes", _own_sums, calls))
    counts = np.bincount(labels, gram.weights, gram.n_clusters)
    inverses = 1 / np.where(counts > 0, counts, np.inf)
    lengths = np.bincount(labels, gram.weights * inverses[labels] * own, gram.n_clusters) * inverses
    norms = np.where(counts > 0, lengths, np.inf)
    rounding = _rounding(gram, lengths[labels])
    with_rounding = [(*call, rounding[band]) for call, band in zip(calls, gram.bands, strict=True)]
    found = gram.workers.fetch("assign", partial(_nearest, norms, inverses), with_rounding)
    nearest, scores = map(np.concatenate, zip(*found, strict=True))
    errors = as_squared_distances(gram.diagonal + scores, gram.diagonal)
    # Summed row by row, the rounding of one far row cannot swamp the rest.
    to_own = gram.diagonal - 2 * own * inverses[labels] + lengths[labels]
    objective = float(gram.weights @ as_squared_distances(to_own, gram.diagonal))
    return Partition(labels, sums, counts, norms, objective, nearest, errors)


def _rounding(gram: Gram, norms: np.ndarray) -> np.ndarray:
    """About the error of each row's squared distance to a centre of that squared length."""
    units = 0.5 if gram.kernel.origin.itemsize == 4 else 32
    return units * np.finfo(gram.kernel.origin.dtype).eps * np.abs(gram.diagonal + norms)


def _repaired(gram: Gram, partition: Partition) -> np.ndarray:
    """Give each empty cluster one of the worst-fitted rows, which cannot raise the objective."""
    labels = partition.nearest.copy()
    empty = np.flatnonzero(np.bincount(labels, gram.weights, gram.n_clusters) == 0)
    if len(empty):
        # Copies of one row have one error, and must not each start a cluster.
        counts = (gram.weights > 0) & (partition.errors > 100 * _rounding(gram, gram.diagonal))
        errors, rows = np.unique(partition.errors * counts, return_index=True)
        worst = rows[errors > 0][::-1][: len(empty)]
        labels[worst] = empty[: len(worst)]
    return labels


def _own_sums(sums: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return sums[labels, np.arange(len(labels))]


def _nearest(
    norms: np.ndarray,
    inverses: np.ndarray,
    sums: np.ndarray,
    labels: np.ndarray,
    rounding: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    scores = norms[:, None] - 2 * inverses[:, None] * sums
    lowest = scores.min(axis=0)
    moves, nearest = np.flatnonzero(lowest + rounding < _own_sums(scores, labels)), labels.copy()
    nearest[moves] = scores[:, moves].argmin(axis=0)
    return nearest, lowest

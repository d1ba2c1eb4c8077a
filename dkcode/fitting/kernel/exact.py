"""Exact kernel k-means: Lloyd's algorithm with the labels as its state (Bauckhage, 2015)."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dkcode import caller, tuning
from dkcode.backends.cpu.kernel_loops import cluster_means, nearest_means
from dkcode.fitting.kernel.gram import ComputedGram, Gram
from dkcode.fitting.kernel.landmarks import KernelSample, KernelSettings
from dkcode.io.sources import Source
from dkcode.maths.kernels.features import NEGLIGIBLE, as_squared_distances
from dkcode.maths.kernels.gram_sums import strips
from dkcode.runtime import Blocks, Demand, Kept, Run

_Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Partition:
    """Labels, and what follows from the centres that they define."""

    labels: np.ndarray
    sums: list[Kept]
    counts: np.ndarray  # (K,) the clusters' weights
    norms: np.ndarray  # (K,) the centres' squared lengths; infinite for an empty cluster
    objective: float
    nearest: np.ndarray  # each row's nearest centre; of tied ones, its own
    distances: np.ndarray  # squared, to that centre; rounding may make some negative
    #: The objective before each iteration, as a mean.
    history: tuple[float, ...] = ()
    converged: bool = False

    def errors(self, gram: Gram) -> np.ndarray:
        return as_squared_distances(self.distances, gram.diagonal)


def exact_demand(start: Demand, settings: KernelSettings, n_clusters: int, rows: Source) -> Demand:
    """Add to the demand of the Nyström start. The model keeps every row, so the client must."""
    n_rows, width = rows.shape
    sums, partitions = 8 * n_clusters * n_rows, 100 * n_rows  # a dozen numbers a row
    if settings.is_stored:
        client = start.client_bytes + partitions + 2 * sums
        row_bytes = start.row_bytes + 16 * width
        return replace(start, row_bytes=row_bytes, client_bytes=client, kept_bytes=2 * sums)
    data, n_bands = n_rows * rows.bytes_a_row(rows.dtype.itemsize), tuning.n_bands(n_rows)
    height = -(-n_rows // n_bands)
    band = rows.read_bytes(height) + (3 * data + 6 * sums) // n_bands
    band += 8 * height * len(strips(height))  # each strip's sums at the rows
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
    run, n_reported = run.part("partition"), 0
    rule = _Rule(gram.weights.sum(), max_iter, tol, tuning.SHORT_STEPS_A_TASK)

    def step(old: Partition) -> Partition:
        run.progress.begin(f"iteration {len(old.history) + 1}", 1)
        if isinstance(gram, ComputedGram) and gram.suits_one_worker(old.labels, old.nearest):
            steps = partial(rule.short_steps, old.labels, old.history)
            new, sums = gram.on_one_worker(steps, old.sums)
            new = replace(new, sums=sums)
        else:
            new = rule.step(gram, old)
        run.progress.advance()
        return new

    def observe(partition: Partition) -> None:
        nonlocal n_reported
        run.clock.offer((lambda: partition) if may_end_early else None)
        for loss in partition.history[n_reported:]:
            run.report(n_reported := n_reported + 1, loss)

    def gather(partition: Partition) -> tuple[Any, ...]:
        return partition.labels, gram.gather(partition.sums), partition.history, partition.converged

    # The sums depend on the order of past moves, so a new sweep would not give the same bits.
    saved, record = run.resume_from_workers(gather)
    if saved:
        first = _evaluate(gram, saved[0], gram.workers.put("sums", saved[1]))
        first = replace(first, history=saved[2], converged=saved[3])
        n_reported = max(len(first.history) - 1, 0)
    else:
        first = _evaluate(gram, labels, gram.sweep(labels, run.part("sweep")))
    iterate = partial(run.aside().iterate, step, first, rule.stop, [record, observe])
    return run.clock.best_effort(iterate)


class _Rule(NamedTuple):
    """How to go from one partition to the next, and when to stop."""

    total_weight: float
    max_iter: float
    tol: float
    steps_a_task: int

    def step(self, gram: Gram, old: Partition) -> Partition:
        labels, history = _repaired(gram, old), (*old.history, old.objective / self.total_weight)
        if not gram.weights[labels != old.labels].any():
            return replace(old, labels=labels, history=history, converged=True)
        new = _evaluate(gram, labels, gram.update(old.sums, old.labels, labels))
        has_levelled = self.tol > 0 and old.objective - new.objective <= self.tol * new.objective
        return replace(new, history=history, converged=has_levelled)

    def stop(self, partition: Partition) -> bool:
        return partition.converged or len(partition.history) >= self.max_iter

    def short_steps(
        self, labels: np.ndarray, history: tuple[float, ...], gram: ComputedGram, sums: list[Kept]
    ) -> tuple[Partition, list[Kept]]:
        """No clock ends these: if the sums are lost, the task must give the same ones again."""
        found = replace(_evaluate(gram, labels, sums), history=history)
        for _ in range(self.steps_a_task):
            found = self.step(gram, found)
            if self.stop(found) or not gram.suits_one_worker(found.labels, found.nearest):
                break
        return replace(found, sums=[]), found.sums


def _evaluate(gram: Gram, labels: np.ndarray, sums: list[Kept]) -> Partition:
    """On a cluster, only the last of these stages is waited for."""
    calls = list(zip(sums, [labels[band] for band in gram.bands], gram.sizes, strict=True))
    workers = gram.workers_for(2)
    (centres,) = workers.keep("centres", _centres, [workers.keep("means", _means, calls)])
    calls_with_centres = [(*call, centres, _rounding(gram)) for call in calls]
    found = gram.workers_for(2 * gram.n_clusters).fetch("assign", _nearest, calls_with_centres)
    nearest, distances, losses, ((counts, norms), *_) = zip(*found, strict=True)
    by_row = np.concatenate(nearest), np.concatenate(distances)
    partition = Partition(labels, sums, counts, norms, sum(losses), *by_row)
    if partition.distances.min() < 0:
        partition.errors(gram)  # raises, unless that is rounding
    return partition


def _rounding(gram: Gram) -> float:
    """About the error of a squared distance, as a share of the two squared lengths."""
    units = 0.5 if gram.kernel.origin.itemsize == 4 else 32
    return units * float(np.finfo(gram.kernel.origin.dtype).eps)


def _repaired(gram: Gram, partition: Partition) -> np.ndarray:
    """Give each empty cluster one of the worst-fitted rows, which cannot raise the objective."""
    labels = partition.nearest
    empty = np.flatnonzero(np.bincount(labels, gram.weights, gram.n_clusters) == 0)
    if len(empty):
        labels, errors = labels.copy(), partition.errors(gram)
        # Copies of one row have one error, and must not each start a cluster.
        counts = (gram.weights > 0) & (errors > 200 * _rounding(gram) * np.abs(gram.diagonal))
        errors, rows = np.unique(errors * counts, return_index=True)
        worst = rows[errors > 0][::-1][: len(empty)]
        labels[worst] = empty[: len(worst)]
    return labels


def _means(sums: np.ndarray, labels: np.ndarray, sizes: _Pair) -> np.ndarray:
    return cluster_means(np.ascontiguousarray(sums), labels, sizes[0])


def _centres(*of_bands: np.ndarray) -> _Pair:
    """Return the clusters' weights, and their centres' squared lengths."""
    weights, means = np.array(of_bands).swapaxes(0, 1)
    counts = weights.sum(axis=0)
    inverses = 1 / np.where(counts > 0, counts, np.inf)
    lengths = (weights * inverses * means).sum(axis=0) * inverses
    return counts, np.where(counts > 0, lengths, np.inf)


def _nearest(
    sums: np.ndarray, labels: np.ndarray, sizes: _Pair, centres: _Pair, rounding: float
) -> tuple[np.ndarray, np.ndarray, float, _Pair]:
    sums = np.ascontiguousarray(sums)
    nearest, distances, loss = nearest_means(sums, labels, *sizes, *centres, rounding, NEGLIGIBLE)
    return nearest, distances, loss, centres

"""Size blocks and samples from the layout and the memory budget, before any row is read."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import psutil

from dkcode.io.sources import Source
from dkcode.runtime.budget import Budget, format_size, limit_for, usable

BLOCK_BYTES = 2**25
#: Multiply-adds that take a few milliseconds, and so dwarf the cost of a task.
TASK_WORK = 2**27
#: Summaries added by one task.
FAN_IN = 4
_WANTED_BLOCKS = 32
_PARTIAL_BLOCKS = 256
# Summaries that wait for their siblings: up to FAN_IN − 1 on each level of the tree.
_WAITING_SUMMARIES = 10
# A block's weights, and about three more numbers a row while it is summarised.
_ROW_OVERHEAD_BYTES = 32


@dataclass(frozen=True)
class Demand:
    """What a job needs besides the rows. Sizes are in bytes."""

    row_work: int  # multiply-adds for one row
    row_bytes: int = 0  # results and scratch for one row
    task_bytes: int = 0  # the model and scratch of one task
    summary_bytes: int = 0
    client_bytes: int = 0  # the solver's state and scratch
    kept_bytes: int = 0  # results that stay where tasks run, all together
    sample_row_bytes: int = 0  # what is computed and held for each row of the sample
    least_sample: int = 0  # rows
    wanted_sample: int = 0  # rows
    rereads: bool = False
    #: Whether only some blocks may be read. They are then small, to come from many places.
    is_partial: bool = False
    solver: str = ""  # as a dry run names it

    @classmethod
    def together(cls, demands: Sequence[Self]) -> Self:
        """For jobs that share each read and one sample, and take turns within a task."""
        added = {"row_work", "task_bytes", "summary_bytes", "client_bytes"}
        values = {name: [vars(demand)[name] for demand in demands] for name in vars(demands[0])}
        merged: dict[str, Any] = {k: sum(v) if k in added else max(v) for k, v in values.items()}
        return cls(**merged)


@dataclass(frozen=True)
class Plan:
    """`edges` and `sample_rows` shape the result, and never depend on the number of workers."""

    edges: Sequence[int]
    sample_rows: int
    keep: bool  # whether blocks stay in memory between passes
    max_tasks: int  # that may run at once in the client
    reads_ahead: bool = False  # whether a task has room to read a block while it works on another
    least_sample: int = 0  # rows
    least_limit: int = 0  # with which each process that runs tasks can follow this plan


class BudgetError(MemoryError):
    """A job cannot fit in the memory that it is allowed."""


def make_plan(
    rows: Source,
    weights: Source | None,
    demand: Demand,
    budget: Budget,
    like: tuple[Sequence[int], int] | None = None,
) -> Plan:
    """Raises BudgetError if the job cannot fit. `like` is an earlier plan's edges and sample."""
    if not budget.workers:
        demand = replace(demand, client_bytes=demand.client_bytes + demand.kept_bytes)
    n_rows, row_bytes = rows.shape[0], rows.bytes_a_row(rows.dtype.itemsize)

    def task_need(size: int) -> int:
        reads = rows.read_bytes(size) + (weights.read_bytes(size) if weights else 0)
        converted = 0 if rows.array.dtype == rows.dtype else row_bytes
        scratch = size * (converted + demand.row_bytes + _ROW_OVERHEAD_BYTES)
        return reads + scratch + demand.task_bytes + (FAN_IN + 1) * demand.summary_bytes

    def rows_within(allowance: float) -> int:
        return max(bisect_right(range(1, n_rows + 1), allowance, key=task_need), 1)

    sample_row_bytes = row_bytes + demand.sample_row_bytes + _ROW_OVERHEAD_BYTES
    # Where results dwarf the rows, it is cheap to read a chunk several times.
    result_rows = (
        BLOCK_BYTES // demand.row_bytes or 1 if demand.row_bytes > 8 * row_bytes else n_rows
    )
    least, least_sample = min(rows.least_rows, result_rows, n_rows), demand.least_sample
    if like:
        least, demand = _tallest(like[0]), replace(demand, least_sample=like[1], wanted_sample=0)
    sample_rows, allowance, spare = _share_out(demand, budget, task_need(least), sample_row_bytes)
    most = rows_within(allowance)
    if most < result_rows:
        rows.warn_of_waste(most)
    most = min(most, 8 * result_rows)
    worthwhile = max(TASK_WORK // demand.row_work, 8 * demand.summary_bytes // row_bytes)
    # Half as many blocks are enough where each would take only a few milliseconds.
    worthwhile = max(worthwhile, min(4 * worthwhile, -(-2 * n_rows // _WANTED_BLOCKS)))
    target = min(
        -(-n_rows // _PARTIAL_BLOCKS)
        if demand.is_partial
        else max(-(-n_rows // _WANTED_BLOCKS), worthwhile),
        max(BLOCK_BYTES // (row_bytes + demand.row_bytes), 1),
        # Threads in the client share one allowance, so leave room for several.
        most if budget.workers else rows_within((allowance + 3 * task_need(least)) / 4),
        most,
    )
    edges = like[0] if like else _cut(rows.boundaries, n_rows, target, most)
    need = task_need(_tallest(edges))
    data_bytes = n_rows * (rows.row_bytes + (weights.row_bytes if weights else 0))
    if budget.workers:
        room = sum(usable(limit) - threads * need for limit, threads in budget.workers)
        # Blocks are never spread quite evenly.
        keep = demand.rereads and data_bytes <= 0.8 * room - sample_rows * sample_row_bytes
    else:
        room = min(spare - 2 * need, 0.8 * psutil.virtual_memory().available - 2 * need)
        keep = demand.rereads and not rows.resident and data_bytes <= room
        spare -= keep * data_bytes
    threads = max((count for _, count in budget.workers), default=budget.threads)
    has_room = (allowance if budget.workers else spare // threads) >= 2 * need
    held = sample_rows * sample_row_bytes + _WAITING_SUMMARIES * demand.summary_bytes
    if budget.workers:
        held += threads * need + demand.kept_bytes // len(budget.workers)
    else:
        held += need + demand.client_bytes + sample_rows * sample_row_bytes
    reads_ahead = has_room and not (keep or rows.resident)
    facts = keep, max(spare // need, 1), reads_ahead, least_sample, limit_for(held)
    return Plan(edges, sample_rows, *facts)


def even_edges(n_rows: int, n_blocks: int) -> list[int]:
    """Cut rows into that many blocks, or as nearly as leaves none empty."""
    n_blocks = min(max(n_blocks, 1), n_rows)
    return [n_rows * index // n_blocks for index in range(n_blocks + 1)]


def _tallest(edges: Sequence[int]) -> int:
    return max(stop - start for start, stop in pairwise(edges))


def _share_out(
    demand: Demand, budget: Budget, least_task: int, sample_row_bytes: int
) -> tuple[int, int, int]:
    """Return the sample's rows, the bytes one task may take, and the bytes left in the client."""
    waiting = _WAITING_SUMMARIES * demand.summary_bytes
    least_sample = demand.least_sample * sample_row_bytes
    in_client = demand.client_bytes + (0 if budget.workers else waiting + least_task)
    # Shuffling copies the sample.
    require_room("this process", budget.client, in_client + 2 * least_sample)
    room = usable(budget.client)
    sample = min(demand.wanted_sample * sample_row_bytes, room // 5, (room - in_client) // 2)
    kept = demand.kept_bytes // max(len(budget.workers), 1)
    for limit, threads in budget.workers:
        in_worker = waiting + threads * least_task
        require_room(f"each worker of {threads} thread(s)", limit, in_worker + least_sample + kept)
        sample = min(sample, usable(limit) // 5, usable(limit) - in_worker)
    sample = max(sample, least_sample)
    spare = room - demand.client_bytes - waiting - sample
    allowances = [
        (usable(limit) - waiting - sample) // threads for limit, threads in budget.workers
    ]
    return sample // sample_row_bytes, min(allowances, default=spare), spare


def require_room(who: str, limit: int, array_bytes: int) -> None:
    if array_bytes > usable(limit):
        raise BudgetError(
            f"This job needs a memory limit of {format_size(limit_for(array_bytes))} for {who}, "
            f"which has {format_size(limit)}. Raise the limit (--memory-limit, or "
            "dkcode.memory-limit in dask's config), lower K, or store the data in smaller chunks."
        )


def _cut(boundaries: Sequence[int], n_rows: int, target: int, most: int) -> list[int]:
    """Join chunks up to `target` rows. Split a chunk only if it has more than `most`."""
    edges = [0]
    while (start := edges[-1]) < n_rows:
        if start + target >= n_rows:
            stop = n_rows
        elif (stop := boundaries[bisect_right(boundaries, start + target) - 1]) == start:
            following = bisect_right(boundaries, start)
            stop = boundaries[following] if following < len(boundaries) else n_rows
        pieces = -(-(stop - start) // most)
        edges.extend(start + (stop - start) * piece // pieces for piece in range(1, pieces + 1))
    return edges

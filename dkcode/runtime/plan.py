"""Size blocks and samples from the layout and the memory budget, before any row is read."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import log2
from typing import Any, Self

from dkcode import tuning
from dkcode.io.sources import Source
from dkcode.runtime.budget import Budget, format_size, limit_for, usable
from dkcode.runtime.tree import FAN_IN

# Summaries that wait for their siblings: up to FAN_IN − 1 on each level of the tree.
_WAITING_SUMMARIES = 10
# A block's weights, and about three more numbers a row while it is summarised.
_ROW_OVERHEAD_BYTES = 32
Earlier = tuple[Sequence[int], int] | None  # the edges and the sample of a plan to be repeated


@dataclass(frozen=True)
class Demand:
    """What a job needs besides the rows. Sizes are in bytes."""

    row_work: int  # multiply-adds for one row
    row_bytes: int = 0  # results and scratch for one row
    task_bytes: int = 0  # the model and scratch of one task
    summary_bytes: int = 0
    client_bytes: int = 0  # the solver's state and scratch
    training_bytes: int = 0  # the same on a worker, while it trains on the sample
    kept_bytes: int = 0  # results that stay where tasks run, all together
    sample_row_bytes: int = 0  # what is computed and held for each row of the sample
    least_sample: int = 0  # rows
    wanted_sample: int = 0  # rows
    rereads: bool = False
    #: Whether only some blocks may be read. They are then small, to come from many places.
    is_partial: bool = False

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
    reads_ahead: int = 0  # the blocks that each thread has on their way while it works on another
    blocks_a_task: int = 1  # at most, on a cluster
    blocks_kept_together: int = 1  # at most, as a worker can spill only the results of whole tasks
    summary_bytes: int = 0
    least_sample: int = 0  # rows
    least_limit: int = 0  # with which each process that runs tasks can follow this plan

    @property
    def n_blocks(self) -> int:
        return len(self.edges) - 1


class BudgetError(MemoryError):
    """A job cannot fit in the memory that it is allowed."""


def make_plan(
    rows: Source, weights: Source | None, demand: Demand, budget: Budget, like: Earlier = None
) -> Plan:
    """Raises BudgetError if the job cannot fit."""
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

    # Set the sample aside, with room for the smallest block that is worth reading.
    result_rows = n_rows
    if demand.row_bytes > tuning.RESULTS_TO_ROWS * row_bytes:
        result_rows = tuning.BLOCK_BYTES // demand.row_bytes or 1
    least, least_sample = min(rows.least_rows, result_rows, n_rows), demand.least_sample
    if like:
        least, demand = _tallest(like[0]), replace(demand, least_sample=like[1], wanted_sample=0)
    sample_row_bytes = row_bytes + demand.sample_row_bytes + _ROW_OVERHEAD_BYTES
    sample_rows, allowance, spare = _share_out(demand, budget, task_need(least), sample_row_bytes)
    sample_bytes = sample_rows * sample_row_bytes

    # Cut the rows into blocks.
    if (most := rows_within(allowance)) < result_rows:
        rows.warn_of_waste(most)
    most = min(most, tuning.RESULTS_TO_ROWS * result_rows)
    target = min(_wanted_rows(demand, n_rows, row_bytes), most)
    if not budget.workers:
        n_tasks = tuning.TASKS_IN_CLIENT
        target = min(target, rows_within((allowance + (n_tasks - 1) * task_need(least)) / n_tasks))
    if rows.resident and target < n_rows <= tuning.EVEN_BLOCKS * target:
        target = min(-(-n_rows // 2 ** round(log2(n_rows / target))), most)  # for any 2ⁿ threads
    edges = like[0] if like else _cut(rows.boundaries, n_rows, target, most)
    need = task_need(_tallest(edges))

    # Spend what is left on keeping the blocks, or on reading ahead.
    data_bytes = n_rows * (rows.row_bytes + (weights.row_bytes if weights else 0))
    held = sample_bytes + _WAITING_SUMMARIES * demand.summary_bytes
    if budget.workers:
        room = sum(usable(limit) - threads * need for limit, threads in budget.workers)
        room -= len(budget.workers) * sample_bytes  # any of them may come to hold it
        keep = demand.rereads and data_bytes <= tuning.KEPT_SHARE * room
        held += max(threads for _, threads in budget.workers) * need
        held += demand.training_bytes + demand.kept_bytes // len(budget.workers)
    else:
        keep = demand.rereads and not rows.resident
        keep = keep and data_bytes <= min(spare, tuning.KEPT_SHARE * budget.free()) - 2 * need
        spare -= data_bytes if keep else 0
        allowance = spare // budget.threads
        held += need + demand.client_bytes + sample_bytes
    room_ahead = 0 if keep else max(allowance // need - 1, 0)
    block_bytes = _tallest(edges) * row_bytes
    return Plan(
        edges,
        sample_rows,
        keep=keep,
        max_tasks=max(spare // need, 1),
        reads_ahead=min(_wanted_ahead(rows, edges, budget), room_ahead),
        blocks_a_task=max(tuning.TASK_BYTES // block_bytes, 1),
        blocks_kept_together=max(allowance // (tuning.KEPT_GROUPS_IN_MEMORY * block_bytes), 1),
        summary_bytes=demand.summary_bytes,
        least_sample=least_sample,
        least_limit=limit_for(held),
    )


def is_short(rows: Source, demand: Demand) -> bool:
    """Whether the rows lie in this process, and would make only one block."""
    if rows.lazy or not rows.resident:
        return False
    n_rows, row_bytes = rows.shape[0], rows.bytes_a_row(rows.dtype.itemsize) + demand.row_bytes
    return n_rows * demand.row_work <= tuning.TASK_WORK and n_rows * row_bytes <= tuning.BLOCK_BYTES


def _wanted_ahead(rows: Source, edges: Sequence[int], budget: Budget) -> int:
    if rows.is_remote:
        return tuning.REMOTE_READS_AHEAD
    n_threads = sum(count for _, count in budget.workers) or budget.threads
    return 1 if len(edges) > tuning.BLOCKS_TO_READ_AHEAD * n_threads and not rows.resident else 0


def _wanted_rows(demand: Demand, n_rows: int, row_bytes: int) -> int:
    """The rows of a block, if memory allows."""
    largest = max(tuning.BLOCK_BYTES // (row_bytes + demand.row_bytes), 1)
    if demand.is_partial:
        return min(-(-n_rows // tuning.WANTED_BLOCKS_IF_PARTIAL), largest)
    to_dwarf_summary = tuning.BLOCK_TO_SUMMARY * demand.summary_bytes // row_bytes
    to_dwarf_summary = min(
        to_dwarf_summary, tuning.SUMMARY_WORK * demand.summary_bytes // demand.row_work
    )
    worthwhile = max(tuning.TASK_WORK // demand.row_work, to_dwarf_summary)
    # Half as many blocks are enough where each would take only a few milliseconds.
    in_half_as_many = min(4 * worthwhile, -(-2 * n_rows // tuning.WANTED_BLOCKS))
    return min(max(-(-n_rows // tuning.WANTED_BLOCKS), worthwhile, in_half_as_many), largest)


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
    room, parts = usable(budget.client), tuning.SAMPLE_MEMORY_PARTS
    sample = demand.wanted_sample * sample_row_bytes
    # Shuffling copies the sample. On a cluster, the client sees only a few of its rows.
    if not budget.workers:
        in_client += 2 * least_sample
        sample = min(sample, room // parts, (room - in_client) // 2 + least_sample)
    require_room("this process", budget.client, in_client)
    kept = demand.kept_bytes // max(len(budget.workers), 1)
    for limit, threads in budget.workers:
        in_worker = waiting + threads * least_task + demand.training_bytes
        require_room(f"each worker of {threads} thread(s)", limit, in_worker + least_sample + kept)
        sample = min(sample, usable(limit) // parts, usable(limit) - in_worker)
    sample = max(sample, least_sample)
    spare = room - demand.client_bytes - waiting - sample
    allowances = [(usable(limit) - waiting - sample) // count for limit, count in budget.workers]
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

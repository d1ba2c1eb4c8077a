"""Hold a band of blocks where tasks run, while other blocks are read and meet it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from dkcode import threads
from dkcode.matrices import Block
from dkcode.runtime.blocks import Blocks, OnWorkers, same
from dkcode.runtime.budget import usable
from dkcode.runtime.executor import Executor, Kept
from dkcode.runtime.graphs import Calls
from dkcode.runtime.run import Run
from dkcode.runtime.tasks import BlockJob


@dataclass(frozen=True)
class Bands:
    """Runs of blocks. They follow the memory limit, and never the number of workers."""

    blocks: Blocks
    #: The numbers of each band's blocks.
    members: list[Sequence[int]]
    #: How many bands can be held at once: one for each process that runs tasks.
    at_once: int
    #: Runs no more tasks at once than fit beside a band.
    executor: Executor

    @classmethod
    def of(cls, blocks: Blocks, which: Sequence[int], wanted_rows: int, beside: int) -> Self:
        """Join the listed blocks, as far as memory allows. The client holds `beside` bytes too."""
        rows, budget = blocks.source, blocks.executor.budget()
        height = max(blocks.rows_in([index]) for index in which)
        block = height * rows.bytes_a_row(rows.dtype.itemsize)
        task = rows.read_bytes(height) + (0 if rows.array.dtype == rows.dtype else block)
        rooms = [(usable(limit), count) for limit, count in budget.workers]
        rooms = rooms or [(usable(budget.client) - beside, 1)]
        band = min(min(room // 2, room - count * task) for room, count in rooms)
        size = max(min(band // block, wanted_rows // height), 1)
        members = [which[part] for part in threads.even_slices(len(which), -(-len(which) // size))]
        executor = blocks.executor.limited(max((min(rooms)[0] - size * block) // task, 1))
        return cls(blocks, members, len(rooms), executor)

    def __len__(self) -> int:
        return len(self.members)

    def hold(self, numbers: Sequence[int], run: Run) -> dict[int, list[Kept]]:
        """Read these bands, each on a worker of its own, and return each one's kept `Block`s."""
        reads = [(index,) for band in numbers for index in self.members[band]]
        kept = iter(self.keep(same, reads, run))
        return {band: [next(kept) for _ in self.members[band]] for band in numbers}

    def keep(self, function: Callable[..., Any], calls: Iterable[tuple], run: Run) -> list[Kept]:
        """As `fetch`, but leave the results where they are made."""
        monitor = run.stage("band").monitor(advances=False)
        return self.executor.keep(self._calls(function, calls, run), monitor, in_turn=True)

    def fetch(self, function: Callable[..., Any], calls: Iterable[tuple], run: Run) -> list[Any]:
        """Each call begins with the number of a block, which is read and takes its place."""
        return self.executor.fetch(self._calls(function, calls, run), run.monitor(advances=False))

    def workers(self, run: Run) -> OnWorkers:
        """For work on held blocks alone, which reads nothing and so may take every thread."""
        return OnWorkers(self.blocks.executor, run)

    def _calls(self, function: Callable[..., Any], calls: Iterable[tuple], run: Run) -> Calls:
        blocks, reads, calls = self.blocks, self.blocks.arguments(), list(calls)
        run.journal.rows_read += blocks.rows_in(index for index, *_ in calls)
        check = BlockJob.on(blocks.source, same, blocks.prepare, checks=True, is_map=False)
        arguments = [(*reads[index], *others) for index, *others in calls]
        upstream = {key: node for own in blocks.reads for key, node in own.graph.items()}
        return Calls(partial(_with_block, check, function), arguments, upstream)


def _with_block(
    check: Callable[..., Block], function: Any, start: int, rows: Any, weights: Any, *others: Any
) -> Any:
    return function(check(start, rows, weights), *others)

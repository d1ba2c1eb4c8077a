"""PCA of few rows: diagonalise their Gram matrix, and combine the rows into components.

Rows can be read only whole, so each band of them is held in turn while others pass by.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, starmap

import numpy as np

from dkcode import tuning
from dkcode.fitting.pca.methods import Goal, most_large_columns
from dkcode.maths import shifted
from dkcode.maths.components import (
    as_amounts,
    centre_gram,
    for_components,
    make_orthonormal,
    sound_spectrum,
)
from dkcode.maths.eigen import leading_eigenpairs
from dkcode.maths.moments import most_components
from dkcode.maths.shifted import ColumnSums
from dkcode.maths.spectrum import Spectrum
from dkcode.matrices import slices
from dkcode.runtime import Blocks, Kept, Run, pairs, require_room, same
from dkcode.runtime.bands import Bands


def by_gram(goal: Goal, blocks: Blocks, which: Sequence[int], run: Run) -> Spectrum | None:
    """The listed blocks stand for all. Return None if large columns spoil the result."""
    run = run.stage("gram")
    spectrum = run.once(lambda run: [_GramFit(goal, blocks, which, run).spectrum()])[0]
    if spectrum:
        run.report(1, spectrum.losses[0])
    return spectrum


def gram_bytes(n_rows: int, width: int, count: int, itemsize: int) -> tuple[int, int]:
    """The client's memory beside the bands: for the Gram matrix, and then for the components."""
    return 8 * (4 * n_rows**2 + width), (count * (8 + itemsize) + 48) * width + 16 * count * n_rows


class _GramFit:
    def __init__(self, goal: Goal, blocks: Blocks, which: Sequence[int], run: Run) -> None:
        self._goal, self._blocks, self._which, self._run = goal, blocks, which, run
        edges, weights = blocks.plan.edges, blocks.all_weights(run.stage("weights"))
        numbers = np.concatenate([np.arange(edges[i], edges[i + 1]) for i in which])
        self._scale = weights.sum() / weights[numbers].sum()
        self._weights = self._scale * weights[numbers]
        #: Where each block's rows lie among those that are read.
        ends = np.cumsum([blocks.rows_in([index]) for index in which]).tolist()
        self._places = dict(zip(which, starmap(slice, pairwise([0, *ends])), strict=True))
        heaviest = which[np.searchsorted(ends, self._weights.argmax(), "right")]
        find_origin = partial(shifted.origin_of, goal.center)
        self._origin: Kept = self._bands(1, 0).keep(find_origin, [(heaviest,)], run.aside())[0]

    def spectrum(self) -> Spectrum | None:
        goal, weights, rows = self._goal, self._weights, self._blocks.source
        (values, vectors), width = self._eigenpairs(), rows.shape[1]
        _, beside = gram_bytes(len(weights), width, len(values), rows.dtype.itemsize)
        if goal.is_fraction:  # the plan could only guess at K
            budget, tallest = self._blocks.executor.budget(), max(np.diff(self._blocks.plan.edges))
            read = 0 if budget.workers else rows.read_bytes(int(tallest))
            require_room("this process", budget.client, beside + read)
        bands = self._bands(tuning.band_rows(rows.row_bytes) // 2, beside)
        components, sums = self._combined(bands, as_amounts(vectors, weights, goal.center))
        (origin,) = bands.workers(self._run).fetch("origin", same, [(self._origin,)])
        values = make_orthonormal(values, components)
        moments = sums.moments(origin, weights, goal.center)
        return sound_spectrum(moments, values, components, sums, most_large_columns(rows))

    def _eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        goal, weights, rows = self._goal, self._weights, self._blocks.source
        n_rows, width = len(weights), rows.shape[1]
        beside, _ = gram_bytes(n_rows, width, 0, 0)
        bands = self._bands(tuning.band_rows(rows.row_bytes), beside)
        # With other memory, a resumed fit has other bands, and sums them anew.
        run, add = self._run.part(f"{len(bands)} bands"), partial(self._with_pairs, bands)
        gram = pairs.sweep(
            pairs.by_band(len(bands)), bands.at_once, add, np.zeros((n_rows,) * 2), run
        )
        gram = centre_gram(gram.copy() if run.journal.is_kept else gram, weights, goal.center)
        most = most_components(int(np.count_nonzero(weights)), weights.sum(), width)
        most = goal.wanted if isinstance(goal.wanted, int) else most
        count = partial(goal.among, most=most, total=np.trace(gram))
        values, vectors = leading_eigenpairs(gram, min(most, n_rows), count)
        n_more = 0 if goal.is_fraction else most - len(values)
        return for_components(np.pad(values, (0, n_more)), np.pad(vectors.T, [(0, n_more), (0, 0)]))

    def _with_pairs(self, bands: Bands, gram: np.ndarray, which: list[pairs.Pair]) -> np.ndarray:
        """Fill in their tiles. If a checkpoint sees some of them early, they are made again."""
        held = bands.hold(sorted({i for i, _ in which}), self._run)
        within, between = [], []
        for i, j in which:
            own = bands.members[i]
            for count, block in enumerate(bands.members[j], 1):
                if i == j:  # the later blocks will meet this one in their turn
                    within.append((own[:count], block, held[i][count - 1], held[i][:count]))
                else:
                    between.append((own, block, block, held[i]))
        within.reverse()  # the longest tasks first
        of_held = partial(bands.workers(self._run).fetch, "gram", shifted.gram_tile)
        of_read = partial(bands.fetch, shifted.gram_tile, run=self._run)
        for fetch, tasks in ((of_held, within), (of_read, between)):
            tiles = fetch([(given, self._origin, *band) for *_, given, band in tasks])
            for (members, block, *_), tile in zip(tasks, tiles, strict=True):
                down, across = self._rows_of(members), self._places[block]
                gram[down, across], gram[across, down] = tile, tile.T
        return gram

    def _combined(self, bands: Bands, amounts: np.ndarray) -> tuple[np.ndarray, ColumnSums]:
        """A task takes some columns of a band, so that only the client holds K × d numbers."""
        run, width = self._run.named("components"), self._blocks.source.shape[1]
        components, sums = np.zeros((len(amounts), width)), ColumnSums(*np.zeros((2, width)))
        size = tuning.component_columns(len(amounts), width)
        cuts = [slice(start, min(start + size, width)) for start in range(0, width, size)]

        def add(numbers: range) -> None:
            held, workers = bands.hold(numbers, run), bands.workers(run)
            own = [amounts[:, self._rows_of(bands.members[i])].copy() for i in numbers]
            given = zip(workers.put("amounts", own), held.values(), strict=True)
            arguments = [(kept, self._origin, *band) for kept, band in given]
            calls = [(cut, *others) for cut in cuts for others in arguments]
            for wave in (calls[part] for part in slices(len(calls), tuning.COMPONENT_TASKS)):
                found = workers.fetch("components", shifted.combined, wave)
                for (cut, *_), (mixes, more) in zip(wave, found, strict=True):
                    components[:, cut] += mixes
                    sums.sums[cut] += more.sums
                    sums.squares[cut] += more.squares
            run.progress.advance(len(numbers))

        run.progress.begin("components", len(bands))
        for part in slices(len(bands), bands.at_once):
            add(range(len(bands))[part])
        return components, sums.scaled(self._scale)

    def _bands(self, wanted_rows: int, beside: int) -> Bands:
        return Bands.of(self._blocks, self._which, wanted_rows, beside)

    def _rows_of(self, members: Sequence[int]) -> slice:
        return slice(self._places[members[0]].start, self._places[members[-1]].stop)

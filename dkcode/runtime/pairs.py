"""Let each band of rows meet every other once, as a Gram matrix needs.

The bands stand in a ring. Each meets itself, then the next, and so on halfway round, which gives
all of them the same work.
"""

from collections.abc import Callable, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from dkcode.matrices import slices
from dkcode.runtime.blocks import same
from dkcode.runtime.run import Run

type Pair = tuple[int, int]


def by_gap(n_bands: int) -> list[list[Pair]]:
    """For bands that all stay in memory: each round gives every band one partner."""
    # Halfway round, each pair would come twice.
    counts = [gap if 2 * gap == n_bands else n_bands for gap in range(n_bands // 2 + 1)]
    return [[(i, (i + gap) % n_bands) for i in range(count)] for gap, count in enumerate(counts)]


def by_band(n_bands: int) -> list[list[Pair]]:
    """For bands that must be read: each round holds one, and its partners pass by."""
    pairs = sorted(chain(*by_gap(n_bands)), key=itemgetter(0))
    return [list(own) for _, own in groupby(pairs, itemgetter(0))]


def sweep[Sums](
    rounds: Sequence[Sequence[Pair]],
    at_once: int,
    add: Callable[[Sums, list[Pair]], Sums],
    sums: Sums,
    run: Run,
    gather: Callable[[Sums], Any] = same,
    put: Callable[[Any], Sums] = same,
) -> Sums:
    """Add the pairs to the sums, some rounds at once, from where the checkpoint stands.

    Sums that lie on the workers go to it through `gather`, and come back through `put`.
    """
    run.progress.begin("Gram sums", len(rounds))
    saved, observe = run.resume_from_workers(lambda last: (last, gather(sums)))
    n_done, sums = (saved[0] + 1, put(saved[1])) if saved else (0, sums)
    run.progress.advance(n_done)
    left = range(n_done, len(rounds))
    for some in (left[part] for part in slices(len(left), at_once)):
        sums = add(sums, [pair for number in some for pair in rounds[number]])
        observe(some[-1])
        run.progress.advance(len(some))
    return sums

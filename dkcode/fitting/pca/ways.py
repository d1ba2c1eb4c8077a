"""Which of PCA's methods serve which rows, and the memory that each needs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from dkcode import tuning
from dkcode.fitting.pca.gram import gram_bytes
from dkcode.fitting.pca.in_memory import is_usable_in_place, lanczos_size
from dkcode.fitting.pca.methods import Goal
from dkcode.fitting.solvers import PCAMethods
from dkcode.io.sources import Source
from dkcode.maths.whole_rows import N_VECTORS, is_wide
from dkcode.runtime import Demand


class Way(NamedTuple):
    name: str  # as `solver_` gives it
    most: int  # the components for which it has room
    demand: Demand
    time_to_read: float  # the share of `max_time` for one read of its blocks
    #: Whether "full" needs its scatter matrix only for `partial_fit`, as the rows are so few.
    diagonalises_gram: bool = False


@dataclass(frozen=True)
class Chooser:
    rows: Source
    goal: Goal
    methods: PCAMethods
    is_timed: bool

    def ways(self) -> list[Way]:
        """List them, best first."""
        methods, (n_rows, width) = self.methods, self.rows.shape
        if not (methods.scatter and methods.krylov):
            if methods.gram:
                return [self._gram()]
            return [self.scatter()] if methods.scatter else self._krylov()
        ways, cost = self._by_columns()
        if width <= tuning.PCA_NARROW_WIDTH:  # `partial_fit` is promised the scatter matrix
            is_small = methods.gram and not (self.rows.lazy or self.rows.is_sparse)
            if is_small and self._gram_cost() < tuning.eigen_cost(width, self._likely):
                ways[0] = ways[0]._replace(diagonalises_gram=2 * n_rows <= width)
            return ways
        if methods.gram and n_rows < width:
            gram, gram_cost = self._gram(), self._gram_cost()
            if gram_cost < cost and self._gram_passes <= methods.most_passes:
                # A checkpoint knows Krylov's ways by their places, so the later ones keep theirs.
                ways, cost = [gram, *ways[1:], ways[0]], gram_cost
            ways.append(gram)  # a refusal names the memory of the last way, which is the least
        if methods.lanczos and self._lanczos_cost() < cost:
            ways.insert(0, self._lanczos())
        return ways

    def scatter(self) -> Way:
        return Way("full", self._most, self._of_moments(None), tuning.TIME_FOR_MOMENTS)

    @property
    def _most(self) -> int:
        return self.goal.wanted if isinstance(self.goal.wanted, int) else min(self.rows.shape)

    @property
    def _likely(self) -> int:
        return min(self._most, tuning.LIKELY_COMPONENTS) if self.goal.is_fraction else self._most

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        """The rows, the columns, the entries of a row, and the cost of a multiply-add with one."""
        rows = self.rows
        effort = tuning.SPARSE_PRODUCT_COST if rows.is_sparse else 1
        return rows.shape[0], rows.shape[1], rows.row_entries, effort

    @property
    def _gram_passes(self) -> float:
        n_read = max(round(self.methods.share * self.rows.shape[0]), 1)
        return tuning.gram_passes(n_read, self.rows.row_bytes)

    def _by_columns(self) -> tuple[list[Way], float]:
        """Return the ways that add up moments, and the cost of the first."""
        width, n_probes = self.rows.shape[1], self._likely + tuning.EXTRA_PROBES
        scatter, krylov = (
            tuning.scatter_cost(*self._sizes),
            tuning.krylov_cost(*self._sizes, n_probes),
        )
        if n_probes * tuning.BASIS_PROBES >= 2 * width:  # Krylov's basis would save no memory
            return [self.scatter()], scatter
        if width <= tuning.PCA_NARROW_WIDTH or scatter <= krylov:
            return [self.scatter(), *self._krylov()], scatter
        return self._krylov(), krylov

    def _gram_cost(self) -> float:
        read = tuning.RESIDENT_READ_COST if self.rows.resident else tuning.STORED_READ_COST
        return tuning.gram_cost(*self._sizes, self._likely, read * self._gram_passes)

    def _lanczos_cost(self) -> float:
        (n_rows, _, entries, effort), size = self._sizes, lanczos_size(self.rows)
        has_room = 4 * tuning.kept_vectors(self._most) <= min(self.rows.shape)
        if not (isinstance(self.goal.wanted, int) and has_room and is_usable_in_place(self.rows)):
            return float("inf")
        return tuning.lanczos_cost(n_rows * entries, size, effort, self._most)

    def _krylov(self) -> list[Way]:
        sizes = [self._most]
        if self.goal.is_fraction:  # K is not known yet, so take the most room that there is
            sizes += [size for size in tuning.COMPONENT_LIMITS if size < self._most]
        time = tuning.TIME_FOR_KRYLOV_PASS
        return [Way("krylov", n, self._of_moments(n + tuning.EXTRA_PROBES), time) for n in sizes]

    def _gram(self) -> Way:
        rows, (n_rows, width) = self.rows, self.rows.shape
        count = 1 if self.goal.is_fraction else self._most  # the fit checks again, once it knows K
        strips = 8 * min(2 * tuning.MOST_STRIP_NUMBERS, n_rows * width)
        demand = Demand(
            row_work=rows.row_entries * tuning.GRAM_BLOCK_WORK,
            # An estimated loss takes the rows' residuals, in float64.
            row_bytes=16 * rows.row_entries if self._is_partial else 0,
            # The origin, and the least band.
            task_bytes=strips + 8 * width + rows.least_rows * rows.row_bytes,
            client_bytes=max(gram_bytes(n_rows, width, count, rows.dtype.itemsize)),
            is_partial=self._is_partial,
        )
        if self._is_partial:  # and its own copy of the components
            demand = replace(demand, task_bytes=demand.task_bytes + 8 * count * width)
        return Way("gram", count, demand, tuning.TIME_FOR_MOMENTS / self._gram_passes)

    def _lanczos(self) -> Way:
        rows, (n_rows, width), count = self.rows, self.rows.shape, self._most
        # The basis and its successor; the images of all parts; the components and the model.
        n_vectors = (
            5 * (tuning.kept_vectors(count) + N_VECTORS) + 2 * tuning.MOST_PANELS * N_VECTORS
        )
        numbers = n_vectors * lanczos_size(rows) + (2 * count + 8) * width + 2 * n_rows
        if is_wide(rows.shape, rows.is_sparse) and tuning.is_float32_gram_cheap(n_rows, count):
            # In float32, each part has a strip, its product, and their sum.
            strip = min(tuning.GRAM_STRIP_COLUMNS, width // tuning.GRAM_PARTS)
            numbers += n_rows * (tuning.GRAM_PARTS * (strip + 2 * n_rows) // 2 + n_rows)
        row_work = rows.row_entries * tuning.MOMENTS_OVERHEAD
        demand = Demand(row_work=row_work, summary_bytes=16 * width, client_bytes=8 * numbers)
        return Way("lanczos", count, demand, 1)

    @property
    def _is_partial(self) -> bool:
        return self.methods.share < 1 or (self.is_timed and not self.rows.resident)

    def _of_moments(self, n_probes: int | None) -> Demand:
        """Without probes, the summary is the whole scatter matrix."""
        rows, (_, width, entries, _) = self.rows, self._sizes
        columns = min(n_probes or width, width)
        summary = 8 * width * columns
        centred = 0 if rows.is_sparse else entries  # a dense copy, in float64
        return Demand(
            row_work=(entries + 1) * (columns + tuning.MOMENTS_OVERHEAD),
            row_bytes=8 * (centred + columns if n_probes else centred),
            task_bytes=2 * summary if rows.is_sparse else 0,
            summary_bytes=summary,
            client_bytes=4 * summary * (tuning.BASIS_PROBES + 1 if n_probes else 1),
            rereads=bool(n_probes) and self.methods.share == 1 and not self.is_timed,
            is_partial=self._is_partial,
        )

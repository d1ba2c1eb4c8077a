"""What k-means does differently on the whole data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dkcode.backends.cpu.nearest import Matcher
from dkcode.fitting.kmeans import KMeansSampleFit
from dkcode.fitting.specs import SchemeSolver, Score
from dkcode.fitting.step import Alternation, State, levelled_off
from dkcode.maths.moves import move_atoms, propose_outliers
from dkcode.matrices import squared_lengths, unit_rows
from dkcode.runtime.blocks import Block, Blocks


class KMeansSolver(SchemeSolver):
    """For the one-hot codebook."""

    sample_fit = KMeansSampleFit
    passes_after_whole_sample = 2

    def scorer(self, blocks: Blocks, atoms: np.ndarray) -> Callable[[Block], Score]:
        match = Matcher(atoms)
        return partial(_score_block, match, not blocks.source.lazy)

    def alternation(self, blocks: Blocks) -> Alternation:
        alternation, tol = super().alternation(blocks), self.settings.tol
        if self.settings.solver == "full":
            return replace(alternation, settled=partial(_barely_moved, tol))
        return replace(alternation, settled=partial(levelled_off, tol), escape=_claim_rare_clusters)


def on_sphere(block: Block) -> Block:
    """Scale rows to length one. A zero row has no direction, so it loses its weight."""
    rows, has_direction = unit_rows(block.rows)
    return Block(rows, block.weights * has_direction, block.start)


def _score_block(match: Matcher, with_labels: bool, block: Block) -> Score:
    labels, errors, counts, residuals = match(block.rows, block.weights)
    loss, atoms = block.weights @ errors, match.atoms
    # The clusters' sums give those of the rows, with no other look at them.
    energy = loss + 2 * np.einsum("ij,ij", residuals, atoms) + counts @ squared_lengths(atoms)
    sums = np.einsum("i,ij->j", counts, atoms) + residuals.sum(axis=0)
    totals = np.hstack([counts.sum(), energy, sums])
    return Score(loss, 0.0, counts.sum(), counts, (labels,) * with_labels, totals)


def _claim_rare_clusters(state: State) -> np.ndarray:
    """Give atoms to far rows that the sample missed, wherever that lowers the loss."""
    statistics = state.statistics
    return move_atoms(state.atoms, statistics.usage, propose_outliers(statistics.worst))


def _barely_moved(tol: float, state: State) -> bool:
    """scikit-learn's rule: the squared shift is at most `tol` times the mean column variance."""
    statistics, shift = state.statistics, state.shift
    atoms, shares = state.atoms.astype(np.float64), statistics.usage / statistics.weight
    within = max(statistics.mean_loss - shares @ np.square(shift).sum(axis=1), 0)
    variance = within + shares @ np.square(atoms - shares @ atoms).sum(axis=1)
    rounding = 1e-30 * np.vdot(atoms, atoms) + 1e-26 * statistics.mean_loss
    return bool(np.vdot(shift, shift) <= tol * variance / atoms.shape[1] + rounding)
